#include <iostream>

#include "lib/core/host/host.h"
#include "lib/core/host/ieee_mode.h"
#include "lib/report/json_report.h"
#include "lib/report/terminal/trace_text.h"
#include "tools/optbench/commands.h"
#include "tools/optbench/output.h"

namespace optbench::cli {

run::ExitStatus diff(const DiffArguments& arguments) {
  const IeeeMode ieee;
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
  using Verdict = verify::TraceDifference::Verdict;
  auto status = run::ExitStatus::passed;
  if (difference.verdict() == Verdict::different) status = run::ExitStatus::failed;
  if (difference.verdict() == Verdict::undecided) status = run::ExitStatus::no_verdict;
  if (!destination) return status;
  return save_result(*destination, report::diff_json(first, second, difference), status);
}

}  // namespace optbench::cli
