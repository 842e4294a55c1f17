#include "lib/core/io/user_text.h"

#include <fmt/format.h>

#include <algorithm>
#include "lib/core/errors.h"
#include "lib/core/io/file.h"
#include "lib/core/io/pickles.h"
#include "lib/core/text.h"

namespace optbench {
namespace {

std::string from_utf16(std::string_view bytes, bool is_big_endian, std::string_view origin) {
  std::u16string units(bytes.size() / 2, u'\0');
  for (size_t index = 0; index < units.size(); ++index) {
    const auto high = static_cast<unsigned char>(bytes[2 * index + (is_big_endian ? 0 : 1)]);
    const auto low = static_cast<unsigned char>(bytes[2 * index + (is_big_endian ? 1 : 0)]);
    units[index] = static_cast<char16_t>(high << 8 | low);
  }
  const auto is_separator = [](char16_t unit) { return unit == u'/'; };
  try {
    // A path converts between encodings with no locale, and would index its every part.
    std::string text;
    for (auto begin = units.begin(); bytes.size() % 2 == 0; text += '/') {
      const auto end = std::find_if(begin, units.end(), is_separator);
      text += std::filesystem::path(begin, end).string();
      if (end == units.end()) return text;
      begin = end + 1;
    }
  } catch (const std::filesystem::filesystem_error&) {
    // It is reported below.
  }
  throw InputError(
      fmt::format("{}: it starts as UTF-16 does, but is not; save it as UTF-8", origin));
}

}  // namespace

std::string decode_text(std::string bytes, std::string_view origin) {
  refuse_pickle(bytes, origin);
  if (bytes.starts_with("\xFE\xFF") || bytes.starts_with("\xFF\xFE"))
    bytes = from_utf16(bytes, bytes[0] == '\xFE', origin);
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  if (bytes.find('\0') != std::string::npos)
    throw InputError(
        fmt::format("{}: not UTF-8 text (it has zero bytes); save it as UTF-8", origin));
  size_t kept = 0;
  for (size_t at = 0; at < bytes.size(); ++at) {
    if (bytes[at] == '\r' && bytes[at + 1] == '\n') continue;
    bytes[kept++] = bytes[at] == '\r' ? '\n' : bytes[at];
  }
  bytes.resize(kept);
  return bytes;
}

std::string read_user_text(const std::filesystem::path& path, size_t max_bytes) {
  return decode_text(read_text(path, max_bytes), printable(path.string()));
}

}  // namespace optbench
