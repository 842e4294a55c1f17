#include "lib/core/host.h"
#include "lib/report/trace_text.h"
#include "lib/suite/trace_case.h"
#include "tools/optbench/commands.h"
#include "tools/optbench/output.h"

namespace optbench::cli {

suite::ExitStatus check(const CheckArguments& arguments) {
  const subject::Variants variants = subject::variants_named(arguments.variants);
  const std::vector<subject::Trace> traces = subject::find_traces(arguments.traces, variants);
  suite::Selection selection;
  for (const subject::Trace& trace : traces) {
    selection.cases.push_back(suite::case_of(trace));
    for (std::filesystem::path& path : trace.paths()) selection.inputs.push_back(std::move(path));
  }
  const report::Destination destination(arguments.json, selection.inputs);
  const report::Environment environment = report::current_environment();
  std::string flags = arguments.reference ? " --reference" : "";
  for (const std::string& name : variants.declared()) flags += " --variant " + name;

  ThreadPool pool(usable_cores());
  std::vector<suite::CaseResult> results;
  for (size_t index = 0; index < traces.size(); ++index) {
    results.push_back(suite::check_trace(selection.cases[index], traces[index], arguments.reference,
                                         flags, pool));
    text_stream(destination) << report::trace_text(index + 1, results.back(),
                                                   style_for(destination, false).colour)
                             << std::flush;
  }
  return conclude(environment, selection, results, destination, arguments.json, arguments.strict);
}

}  // namespace optbench::cli
