#include "lib/report/run_key.h"

#include <fmt/format.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <set>

#include "lib/core/hasher.h"
#include "lib/core/host/installation.h"
#include "lib/core/io/json.h"

namespace optbench::report {
namespace {

namespace fs = std::filesystem;

void add_text(Hasher& hash, const std::string& text) {
  hash.add(std::as_bytes(std::span(text.c_str(), text.size() + 1)));
}

void add_file(Hasher& hash, const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::array<char, 1 << 16> piece{};
  while (file.read(piece.data(), piece.size()).gcount() > 0)
    hash.add(std::as_bytes(std::span(piece).first(static_cast<size_t>(file.gcount()))));
}

// A model or a trace may be far too large to read for this. Its copies on other machines have other
// times.
void add_inputs(Hasher& hash, const suite::Selection& selection, bool with_times) {
  uintmax_t room = uintmax_t{64} << 20;
  for (const fs::path& input : selection.inputs) {
    std::error_code error;
    const uintmax_t size = fs::file_size(input, error);
    if (error) continue;
    if (size <= room) {
      room -= size;
      add_file(hash, input);
    } else {
      add_text(hash,
               fmt::format(
                   "{} {}", size,
                   with_times ? fs::last_write_time(input, error).time_since_epoch().count() : 0));
    }
  }
}

// The MPI module, the Python package and any preloaded library.
void add_late_parts(Hasher& hash) {
  std::error_code error;
  const fs::path folder = library_file().parent_path();
  std::set<fs::path> files{folder / "liboptbench_mpi.so"};
  for (const fs::directory_entry& entry :
       fs::recursive_directory_iterator(folder / "python" / "optbench", error)) {
    if (entry.path().extension() == ".py") files.insert(entry.path());
  }
  for (const fs::path& file : files) add_file(hash, file);
  const char* preloaded = std::getenv("LD_PRELOAD");
  add_text(hash, preloaded == nullptr ? "" : preloaded);
}

}  // namespace

std::string sweep_key(const suite::Selection& selection, bool is_timed) {
  Hasher hash;
  add_text(hash, fmt::format("{} {}", selection.shard.value().sweep, is_timed));
  add_inputs(hash, selection, false);
  return hash.hex();
}

const std::string& build_key() {
  static const std::string key = [] {
    Hasher hash;
    add_file(hash, program_file());
    add_file(hash, library_file());
    return hash.hex();
  }();
  return key;
}

std::string run_key(const Document& environment, const suite::Selection& selection,
                    const std::string& options) {
  Hasher hash;
  for (const char* key : {"build", "processor", "isas", "gpu", "mpi", "processes"})
    add_text(hash, to_json_text(environment.at(key)));
  add_text(hash, options);
  // An id leaves out a default value. But naming the gradients spares a case the heavy tails, and
  // naming the clipping makes it warn if no step is clipped.
  for (const suite::Case& test : selection.cases)
    add_text(hash, fmt::format("{} {} {}", test.id, test.chose_grads, test.chose_clipping));
  add_inputs(hash, selection, true);
  add_late_parts(hash);
  return hash.hex();
}

}  // namespace optbench::report
