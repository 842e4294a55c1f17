#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace optbench::report {

// Where a report goes: a file, which is replaced atomically, a device or pipe, or "-".
class Destination {
 public:
  // Throws InputError now, rather than after the run, if the file cannot be written or is one of
  // `inputs`; or ResourceError, if the disk has no room even for an empty file.
  Destination(const std::string& name, const std::vector<std::filesystem::path>& inputs,
              const std::string& flag = "--json");

  const std::filesystem::path& path() const { return path_; }
  bool is_standard_output() const { return standard_output_; }
  // Whether it is a regular file, or will be one. Only such a report has a journal.
  bool is_replaceable() const { return !standard_output_ && !is_stream_; }

  // Throws ResourceError.
  void write(const std::string& text) const;

 private:
  std::filesystem::path path_;
  bool standard_output_ = false;
  bool is_stream_ = false;
};

}  // namespace optbench::report
