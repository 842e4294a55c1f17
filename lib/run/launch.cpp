#include "lib/run/launch.h"

#include <fmt/format.h>

#include "lib/comm/host_values.h"
#include "lib/core/errors.h"
#include "lib/core/hasher.h"
#include "lib/core/text.h"
#include "lib/run/rank_setup.h"

namespace optbench::run {

std::unique_ptr<comm::MpiJob> start_ranks(const std::string& choice, RunOptions& options) {
  const std::vector<std::string> choices{"auto", "threads", "mpi", "nccl"};
  const std::string word = lowercase(choice);
  if (std::find(choices.begin(), choices.end(), word) == choices.end())
    throw InputError(
        fmt::format("--comm: unknown value {}; {}", quote(choice), suggest(word, choices)));
  if (word == "nccl") options.nccl = NcclUse::always;
  if (word == "threads" || (word != "mpi" && !comm::detect_launch())) return nullptr;

  std::unique_ptr<comm::MpiJob> job = comm::start_mpi(options.timeout);
  options.mpi_world = job->world();
  if (word == "auto") options.nccl = NcclUse::where_possible;
  // Before anything asks about the current device, which would make a context on GPU 0.
  const int index = host_share(*options.mpi_world).index;
  try {
    choose_gpu(index);
  } catch (const ResourceError&) {
    // A case that needs the GPU will say so.
  }
  return job;
}

void require_same_cases(comm::Communicator& job, const suite::Selection& selection) {
  Hasher hash;
  for (const Case& test : selection.cases) {
    const std::string text = fmt::format("{} {} {} {};", test.id, test.steps,
                                         test.model->elements(), test.model->tensors.size());
    hash.add(std::as_bytes(std::span(text)));
  }
  if (const std::optional<int> odd = comm::first_to_differ(job, "the list of cases", hash.hex()))
    throw InputError(
        fmt::format("rank {} has other cases than rank 0: their arguments or files differ", *odd));
}

}  // namespace optbench::run
