#include "lib/report/run_key.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <link.h>

#include <array>
#include <fstream>

#include "lib/core/hasher.h"

namespace optbench::report {
namespace {

namespace fs = std::filesystem;

void add_text(Hasher& hash, const std::string& text) {
  hash.add(std::as_bytes(std::span(text.c_str(), text.size() + 1)));
}

// A model may be far too large to read for this.
void add_file(Hasher& hash, const fs::path& path) {
  constexpr uintmax_t kMostBytesToRead = uintmax_t{256} << 20;
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  if (error) return;
  if (size > kMostBytesToRead)
    return add_text(hash, fmt::format("{} {}", size,
                                      fs::last_write_time(path, error).time_since_epoch().count()));
  std::ifstream file(path, std::ios::binary);
  std::array<char, 1 << 16> piece{};
  while (file.read(piece.data(), piece.size()).gcount() > 0)
    hash.add(std::as_bytes(std::span(piece).first(static_cast<size_t>(file.gcount()))));
}

}  // namespace

const std::string& build_key() {
  static const std::string key = [] {
    Hasher hash;
    add_file(hash, "/proc/self/exe");
    dl_iterate_phdr(
        [](dl_phdr_info* library, size_t /*size*/, void* into) {
          if (fs::path(library->dlpi_name).filename().string().starts_with("liboptbench_optim"))
            add_file(*static_cast<Hasher*>(into), library->dlpi_name);
          return 0;
        },
        &hash);
    return hash.hex();
  }();
  return key;
}

std::string run_key(const Environment& environment, const suite::Selection& selection,
                    const std::string& options) {
  Hasher hash;
  add_text(hash, fmt::format("{}", fmt::join({build_key(), environment.processor, environment.gpu,
                                              environment.mpi, options},
                                             "\n")));
  add_text(hash, fmt::format("{} {}", environment.processes, fmt::join(environment.isas, " ")));
  for (const suite::Case& test : selection.cases) add_text(hash, test.id);
  constexpr size_t kMostFilesToRead = 16;
  for (const fs::path& input : selection.inputs) {
    std::error_code error;
    if (selection.inputs.size() <= kMostFilesToRead) {
      add_file(hash, input);
    } else {
      add_text(hash, fmt::format("{} {}", fs::file_size(input, error),
                                 fs::last_write_time(input, error).time_since_epoch().count()));
    }
  }
  return hash.hex();
}

}  // namespace optbench::report
