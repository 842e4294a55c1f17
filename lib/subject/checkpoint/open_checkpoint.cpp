#include "lib/subject/checkpoint/open_checkpoint.h"

#include <fmt/format.h>

#include <array>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/step/trace/trace_search.h"
#include "lib/subject/checkpoint/own_checkpoint.h"

namespace optbench::subject {
namespace {

// Such as output/checkpoint-8/global_step8/FILE.
constexpr int kDeepestCheckpointFile = 3;

bool is_file_of_checkpoint(const std::filesystem::path& file) {
  constexpr std::array kEndings{".pt",
                                ".pth",
                                ".bin",
                                ".ckpt",
                                ".metadata",
                                ".distcp",
                                ".safetensors",
                                "checkpoint.json",
                                "trainer_state.json"};
  const std::string name = lowercase(file.filename().string());
  return std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

}  // namespace

std::vector<std::filesystem::path> checkpoint_files(const std::filesystem::path& place) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (fs::is_regular_file(place, error)) return {place};
  std::vector<fs::path> files;
  constexpr auto kOptions = fs::directory_options::skip_permission_denied |
                            fs::directory_options::follow_directory_symlink;
  for (fs::recursive_directory_iterator entry(place, kOptions, error), end; !error && entry != end;
       entry.increment(error)) {
    if (is_file_of_checkpoint(entry->path())) files.push_back(entry->path());
    if (entry.depth() + 1 == kDeepestCheckpointFile) entry.disable_recursion_pending();
  }
  return files;
}

bool is_checkpoint(const std::filesystem::path& place) {
  return !has_traces(place) && !checkpoint_files(place).empty();
}

std::unique_ptr<Checkpoint> open_checkpoint(const std::filesystem::path& place,
                                            PythonReader& reader) {
  if (std::error_code ignored; !std::filesystem::exists(place, ignored))
    throw InputError(fmt::format("{} does not exist", quote(place.string())));
  std::unique_ptr<Checkpoint> own = open_own_checkpoint(place);
  return own ? std::move(own) : reader.open(place);
}

}  // namespace optbench::subject
