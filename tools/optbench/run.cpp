#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/report/destination.h"
#include "lib/report/json_report.h"
#include "lib/report/terminal.h"
#include "lib/report/text_layout.h"
#include "tools/optbench/commands.h"

namespace optbench::cli {
namespace {

report::TerminalStyle style_for(int table_descriptor) {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string(value == nullptr ? "" : value);
  };
  const bool capable = variable("TERM") != "dumb";
  return {.colour = capable && isatty(table_descriptor) == 1 && variable("NO_COLOR").empty(),
          .interactive = capable && isatty(STDERR_FILENO) == 1};
}

void mention_unused_gpu(const std::vector<suite::Case>& cases) {
  const auto is_auto = [](const suite::Case& test) { return test.config.backend == "auto"; };
  const std::string note =
      std::any_of(cases.begin(), cases.end(), is_auto) ? suite::unused_gpu_note() : "";
  if (!note.empty()) std::cerr << report::paragraph("Note: ", note);
}

}  // namespace

suite::ExitStatus run(const RunArguments& arguments) {
  suite::RunOptions options;
  options.trace = arguments.trace;
  if (arguments.trace_steps) options.trace_steps = subject::IterationSet(*arguments.trace_steps);
  const suite::Selection selection = suite::select_cases(arguments.request);
  const report::Destination destination(arguments.json, selection.inputs);
  const report::Environment environment = report::current_environment();
  mention_unused_gpu(selection.cases);

  const bool aside = destination.is_standard_output();
  std::ostream& out = aside ? std::cerr : std::cout;
  report::Terminal terminal(selection, out, std::cerr,
                            style_for(aside ? STDERR_FILENO : STDOUT_FILENO));
  const std::vector<suite::CaseResult> results =
      suite::run_cases(selection.cases, options, terminal);
  const suite::ExitStatus status = exit_status(suite::Summary(results), arguments.strict);
  out << report::closing_text(selection, results, status) << std::flush;
  try {
    destination.write(report::json_report(environment, selection, results, status));
  } catch (const ResourceError& error) {
    std::cerr << report::paragraph("optbench: ", error.what());
    return status == suite::ExitStatus::failed ? status : suite::ExitStatus::no_verdict;
  }
  if (!aside) out << "Report: " << printable(arguments.json) << '\n';
  return status;
}

}  // namespace optbench::cli
