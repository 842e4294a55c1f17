#include "tools/optbench/output.h"

#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/report/json_report.h"
#include "lib/report/text_layout.h"

namespace optbench::cli {

std::ostream& text_stream(const report::Destination& destination) {
  return destination.is_standard_output() ? std::cerr : std::cout;
}

// A launcher gives its ranks a terminal of its own, wherever the output then goes.
report::TerminalStyle style_for(const report::Destination& destination, bool is_launched) {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string(value == nullptr ? "" : value);
  };
  const int descriptor = destination.is_standard_output() ? STDERR_FILENO : STDOUT_FILENO;
  const bool capable = !is_launched && variable("TERM") != "dumb";
  return {.colour = capable && isatty(descriptor) == 1 && variable("NO_COLOR").empty(),
          .interactive = capable && isatty(STDERR_FILENO) == 1};
}

suite::ExitStatus write_or_complain(const report::Destination& destination, const std::string& text,
                                    suite::ExitStatus status, const std::function<void()>& then) {
  try {
    destination.write(text);
    if (then) then();
  } catch (const ResourceError& error) {
    std::cerr << report::paragraph("optbench: ", error.what());
    if (status != suite::ExitStatus::failed) return suite::ExitStatus::no_verdict;
  }
  return status;
}

suite::ExitStatus conclude(const report::Environment& environment,
                           const suite::Selection& selection,
                           const std::vector<suite::CaseResult>& results,
                           const report::Destination& destination, const std::string& name,
                           bool strict) {
  const suite::ExitStatus status = exit_status(suite::Summary(results), strict);
  std::ostream& out = text_stream(destination);
  out << report::closing_text(selection, results, status) << std::flush;
  return write_or_complain(
      destination, report::json_report(environment, selection, results, status), status, [&] {
        if (!destination.is_standard_output())
          out << "Report: " << printable(name) << '\n' << std::flush;
      });
}

}  // namespace optbench::cli
