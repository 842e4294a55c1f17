#include "lib/subject/python/code_stamps.h"

#include <fmt/format.h>

#include <fstream>
#include <set>
#include <sstream>

#include "lib/core/hasher.h"

namespace optbench::subject {
namespace {

namespace fs = std::filesystem;

constexpr uintmax_t kLargestCodeToRead = 4 << 20;

std::string size_and_time(const fs::path& file) {
  std::error_code ignored;
  return fmt::format("{} {} {}\n", file.string(), fs::file_size(file, ignored),
                     fs::last_write_time(file, ignored).time_since_epoch().count());
}

// Python's caches are left out, since merely running a package writes them.
std::string package_listing(const fs::path& folder) {
  std::set<std::string> lines;
  std::error_code error;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied,
                                         error);
  for (; !error && entry != fs::recursive_directory_iterator(); entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.ends_with(".py") || name.find(".so") != std::string::npos)
      lines.insert(size_and_time(entry->path()));
  }
  std::string listing;
  for (const std::string& line : lines) listing += line;
  return listing;
}

std::string stamped_text(const fs::path& place) {
  std::error_code ignored;
  if (fs::is_directory(place, ignored)) return package_listing(place);
  // file_size returns the largest number for anything but a regular file, so that is never read.
  if (fs::file_size(place, ignored) > kLargestCodeToRead) return size_and_time(place);
  std::ostringstream bytes;
  bytes << std::ifstream(place, std::ios::binary).rdbuf();
  return bytes.str();
}

}  // namespace

std::string stamp_of(const fs::path& place) {
  std::error_code ignored;
  if (!fs::exists(place, ignored)) return "";
  const std::string text = stamped_text(place);
  Hasher hash;
  hash.add(std::as_bytes(std::span(text)));
  return hash.hex();
}

}  // namespace optbench::subject
