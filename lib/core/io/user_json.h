// JSON as people and Python write it: with // and /* */ comments, trailing commas, NaN and
// Infinity. The files that optbench itself writes are read strictly, with json.h.
#pragma once

#include <filesystem>
#include <string_view>

#include "lib/core/io/json.h"
#include "lib/core/io/user_text.h"

namespace optbench {

// NaN, Infinity and -Infinity become the strings "nan", "inf" and "-inf". Throws InputError, with a
// message that starts with `origin`, for bad syntax and for all that parse_json refuses.
Json parse_user_json(std::string_view text, std::string_view origin);

// Reads a file that must hold a JSON object, in any encoding that read_user_text takes.
Json read_json_object(const std::filesystem::path& path, size_t max_bytes = kMaxSettingsBytes);

}  // namespace optbench
