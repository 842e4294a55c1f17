// Text files as editors and shells save them.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace optbench {

// Of a suite, a recipe or a model's config.
inline constexpr size_t kMaxSettingsBytes = size_t{16} << 20;

// UTF-8 or UTF-16, as UTF-8 with plain newlines and no byte-order mark. Throws InputError,
// starting with `origin`, for what is not text.
std::string decode_text(std::string bytes, std::string_view origin);
std::string read_user_text(const std::filesystem::path& path, size_t max_bytes = kMaxSettingsBytes);

}  // namespace optbench
