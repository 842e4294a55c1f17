#include <fmt/format.h>

#include <iostream>

#include "lib/core/host/host.h"
#include "lib/core/host/ieee_mode.h"
#include "lib/core/text.h"
#include "lib/report/checkpoint_json.h"
#include "lib/report/json_report.h"
#include "lib/report/terminal/checkpoint_text.h"
#include "lib/report/terminal/trace_text.h"
#include "lib/step/trace/trace_search.h"
#include "lib/subject/checkpoint/open_checkpoint.h"
#include "tools/optbench/commands.h"
#include "tools/optbench/output.h"

namespace optbench::cli {

namespace {

template <class Verdict>
run::ExitStatus status_of_diff(Verdict verdict) {
  if (verdict == Verdict::different) return run::ExitStatus::failed;
  return verdict == Verdict::undecided ? run::ExitStatus::no_verdict : run::ExitStatus::passed;
}

run::ExitStatus diff_checkpoints(const DiffArguments& arguments) {
  if (!arguments.variants.empty()) throw InputError("--variant is for traces, not checkpoints");
  const std::array places{arguments.first, arguments.second};
  std::vector<std::filesystem::path> inputs;
  for (const std::string& place : places) {
    if (subject::has_traces(place))
      throw InputError(fmt::format(
          "{} is a trace, and the other is a checkpoint; diff takes two of a kind", quote(place)));
    std::ranges::copy(subject::checkpoint_files(place), std::back_inserter(inputs));
  }
  std::optional<report::Destination> destination;
  if (arguments.json) destination.emplace(*arguments.json, inputs);

  // A reader dies with the thread that started it, so the pool outlives both.
  ThreadPool pool(usable_cores());
  std::array<std::unique_ptr<subject::Checkpoint>, 2> both;
  pool.for_each(both.size(), [&](size_t index, size_t) {
    both.at(index) = subject::open_checkpoint(places.at(index), arguments.python);
  });
  const verify::CheckpointDifference difference =
      verify::diff_checkpoints(*both[0], *both[1], pool);
  (destination ? text_stream(*destination) : std::cout)
      << report::checkpoint_diff_text(difference) << std::flush;
  const run::ExitStatus status = status_of_diff(difference.verdict());
  if (!destination) return status;
  return save_result(*destination,
                     report::report_text(report::checkpoint_diff_json(
                         both[0]->index(), both[1]->index(), difference)),
                     status);
}

run::ExitStatus diff_traces(const DiffArguments& arguments) {
  const subject::Variants variants = subject::variants_named(arguments.variants);
  const subject::Trace first(arguments.first, variants);
  const subject::Trace second(arguments.second, variants);
  std::vector<std::filesystem::path> inputs = first.paths();
  for (std::filesystem::path& path : second.paths()) inputs.push_back(std::move(path));
  std::optional<report::Destination> destination;
  if (arguments.json) destination.emplace(*arguments.json, inputs);

  ThreadPool pool(usable_cores());
  const verify::TraceDifference difference = verify::diff_traces(first, second, pool);
  (destination ? text_stream(*destination) : std::cout)
      << report::diff_text(difference) << std::flush;
  const run::ExitStatus status = status_of_diff(difference.verdict());
  if (!destination) return status;
  return save_result(*destination, report::diff_json(first, second, difference), status);
}

}  // namespace

run::ExitStatus diff(const DiffArguments& arguments) {
  const IeeeMode ieee;
  return subject::is_checkpoint(arguments.first) || subject::is_checkpoint(arguments.second)
             ? diff_checkpoints(arguments)
             : diff_traces(arguments);
}

}  // namespace optbench::cli
