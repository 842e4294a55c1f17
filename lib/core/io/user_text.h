// Reads the text files that people write, in the encodings that their editors and shells save.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

namespace optbench {

// The size limit of a suite file, a model's config.json or a script that a recipe sources.
inline constexpr size_t kMaxSettingsBytes = size_t{16} << 20;

// Reads a UTF-8, UTF-16 or UTF-32 file, and returns it as UTF-8 with LF line ends and no byte-order
// mark. Throws InputError, naming the file, if it is not text or is larger than `max_bytes`.
std::string read_user_text(const std::filesystem::path& path, size_t max_bytes = kMaxSettingsBytes);

}  // namespace optbench
