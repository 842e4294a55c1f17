#include "lib/report/destination.h"

#include <fmt/format.h>

#include <cerrno>
#include <fstream>
#include <iostream>

#include "lib/core/errors.h"
#include "lib/core/io/file.h"
#include "lib/core/text.h"

namespace optbench::report {

namespace fs = std::filesystem;

Destination::Destination(const std::string& name, const std::vector<fs::path>& inputs,
                         const std::string& flag)
    : path_(name), standard_output_(name == "-" || name == "/dev/stdout") {
  if (standard_output_) return;
  std::error_code error;
  for (const fs::path& input : inputs) {
    if (fs::equivalent(path_, input, error)) {
      throw InputError(fmt::format(
          "the report would replace {}, which this run reads; choose another place with {}",
          quote(input.string()), flag));
    }
  }
  const fs::file_status status = fs::status(path_, error);
  if (fs::is_directory(status) || !path_.has_filename()) {
    throw InputError(fmt::format("the report needs the name of a file, not {}", quote(name)));
  }
  is_stream_ = fs::exists(status) && !fs::is_regular_file(status);
  if (is_stream_) return;
  // Through a link, the file that it points to is replaced and the link stays.
  if (fs::exists(status)) path_ = fs::canonical(path_);
  if (path_.has_parent_path()) fs::create_directories(path_.parent_path(), error);
  try {
    const AtomicFile trial(path_);
  } catch (const WriteError& failure) {
    // A full disk is no mistake in the command.
    if (failure.code == ENOSPC || failure.code == EDQUOT) throw;
    throw InputError(fmt::format("{}; choose another place with {}", failure.what(), flag));
  }
}

void Destination::write(const std::string& text) const {
  if (standard_output_) {
    if (!(std::cout << text << std::flush))
      throw ResourceError("cannot write the report to standard output");
  } else if (is_stream_) {
    std::ofstream stream(path_);
    if (!(stream << text << std::flush))
      throw ResourceError(fmt::format("cannot write {}", quote(path_.string())));
  } else {
    AtomicFile file(path_);
    file.write(0, std::as_bytes(std::span(text)));
    file.replace();
  }
}

}  // namespace optbench::report
