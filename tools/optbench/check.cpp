#include <algorithm>

#include "lib/core/errors.h"
#include "lib/step/trace/trace_search.h"
#include "lib/subject/checkpoint/open_checkpoint.h"
#include "tools/optbench/commands.h"
#include "tools/optbench/saved_run_checker.h"

namespace optbench::cli {
namespace {

// Whether the current folder holds the checkpoint, or lies within it.
bool is_working_beside(const std::string& checkpoint) {
  namespace fs = std::filesystem;
  const fs::path place = fs::canonical(checkpoint);
  const fs::path here = fs::current_path();
  return place.parent_path() == here || std::ranges::mismatch(place, here).in1 == place.end();
}

}  // namespace

run::ExitStatus check(const CheckArguments& arguments) {
  std::vector<std::string> traces;
  std::vector<std::string> checkpoints;
  for (const std::string& place : arguments.places)
    (subject::is_checkpoint(place) ? checkpoints : traces).push_back(place);
  if (traces.empty() && (arguments.reference || !arguments.variants.empty()))
    throw InputError(
        "--reference and --variant are for traces: a checkpoint has no steps to judge");
  // Nothing that was not asked for is written beside a checkpoint.
  CheckArguments settled = arguments;
  if (arguments.output.json == kDefaultReport &&
      std::ranges::any_of(checkpoints, &is_working_beside))
    settled.output.json.reset();
  const SavedRunChecker checker(settled);
  return checker.deliver(subject::find_traces(traces, checker.variants()), {}, checkpoints).status;
}

}  // namespace optbench::cli
