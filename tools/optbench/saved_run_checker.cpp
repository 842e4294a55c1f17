#include "tools/optbench/saved_run_checker.h"

#include "lib/core/host/host.h"
#include "lib/report/json_report.h"
#include "lib/report/terminal/checkpoint_text.h"
#include "lib/report/terminal/trace_text.h"
#include "lib/run/checkpoint_case.h"
#include "lib/run/trace_case.h"
#include "lib/subject/checkpoint/open_checkpoint.h"
#include "tools/optbench/output.h"

namespace optbench::cli {

SavedRunChecker::SavedRunChecker(const CheckArguments& arguments)
    : output_(arguments.output),
      variants_(subject::variants_named(arguments.variants)),
      options_{arguments.reference, verify::Allowances(arguments.allowed)},
      python_(arguments.python),
      flags_(arguments.reference ? " --reference" : "") {
  for (const std::string& name : variants_.declared()) flags_ += " --variant " + name;
  for (const std::string& text : arguments.allowed) flags_ += " --allow " + suite::shell_word(text);
}

run::CaseResult SavedRunChecker::result_of(const suite::Case& test, const subject::Trace& trace,
                                           ThreadPool& pool) const {
  return run::check_trace(test, trace, options_, flags_, pool);
}

SavedRunChecker::Verdict SavedRunChecker::deliver(
    const std::vector<subject::Trace>& traces, const report::Incomplete& incomplete,
    const std::vector<std::string>& checkpoints) const {
  suite::Selection selection;
  for (const subject::Trace& trace : traces) {
    selection.cases.push_back(run::case_of(trace));
    for (std::filesystem::path& path : trace.paths()) selection.inputs.push_back(std::move(path));
  }
  for (const std::string& place : checkpoints) {
    selection.cases.push_back(run::case_of_checkpoint(place));
    std::ranges::copy(subject::checkpoint_files(place), std::back_inserter(selection.inputs));
  }
  Outputs outputs(output_, selection.inputs);
  report::Document document = report::report_head(selection);

  ThreadPool pool(usable_cores());
  subject::PythonReader reader(python_);
  std::vector<run::CaseResult> results;
  for (const suite::Case& test : selection.cases) {
    const size_t index = results.size();
    const bool is_trace = index < traces.size();
    results.push_back(is_trace
                          ? result_of(test, traces[index], pool)
                          : run::check_checkpoint(test, reader, options_.allowances, flags_, pool));
    document["cases"].push_back(report::case_json(results.back()));
    outputs.text() << (is_trace ? report::trace_text : report::checkpoint_text)(
                          index + 1, results.back(), style_for(outputs.text()).colour)
                   << std::flush;
  }
  if (!incomplete.reason.empty()) document["incomplete"] = incomplete.reason;
  report::sum_up(document, output_.strict);
  outputs.text() << report::closing_text(
      {}, results, static_cast<run::ExitStatus>(document["exit_status"].get<int>()), incomplete);
  const run::ExitStatus status = outputs.deliver(document);
  return {status, std::move(document)};
}

}  // namespace optbench::cli
