#include "lib/core/host/host.h"
#include "lib/report/json_report.h"
#include "lib/report/terminal/trace_text.h"
#include "lib/run/trace_case.h"
#include "tools/optbench/commands.h"
#include "tools/optbench/output.h"

namespace optbench::cli {

run::ExitStatus check(const CheckArguments& arguments) {
  const subject::Variants variants = subject::variants_named(arguments.variants);
  const verify::TraceOptions options{arguments.reference, verify::Allowances(arguments.allowed)};
  const std::vector<subject::Trace> traces = subject::find_traces(arguments.traces, variants);
  suite::Selection selection;
  for (const subject::Trace& trace : traces) {
    selection.cases.push_back(run::case_of(trace));
    for (std::filesystem::path& path : trace.paths()) selection.inputs.push_back(std::move(path));
  }
  Outputs outputs(arguments.output, selection.inputs);
  report::Document document = report::report_head(selection);
  std::string flags = arguments.reference ? " --reference" : "";
  for (const std::string& name : variants.declared()) flags += " --variant " + name;
  for (const std::string& text : arguments.allowed) flags += " --allow " + suite::shell_word(text);

  ThreadPool pool(usable_cores());
  std::vector<run::CaseResult> results;
  for (size_t index = 0; index < traces.size(); ++index) {
    results.push_back(
        run::check_trace(selection.cases[index], traces[index], options, flags, pool));
    document["cases"].push_back(report::case_json(results.back()));
    outputs.text() << report::trace_text(index + 1, results.back(),
                                         style_for(outputs.text()).colour)
                   << std::flush;
  }
  report::sum_up(document, arguments.output.strict);
  outputs.text() << report::closing_text(
      selection, results, exit_status(run::Summary(results), arguments.output.strict));
  return outputs.deliver(std::move(document));
}

}  // namespace optbench::cli
