// What the commands that give a verdict share: the terminal's style, and the end of a run.
#pragma once

#include <functional>
#include <ostream>

#include "lib/report/destination.h"
#include "lib/report/environment.h"
#include "lib/report/terminal.h"

namespace optbench::cli {

// Standard output, unless the report goes there.
std::ostream& text_stream(const report::Destination& destination);

report::TerminalStyle style_for(const report::Destination& destination, bool is_launched);

// Gives `status`; or no verdict, if that does not outrank it and the text cannot be written.
suite::ExitStatus write_or_complain(const report::Destination& destination, const std::string& text,
                                    suite::ExitStatus status,
                                    const std::function<void()>& then = nullptr);

// Prints the verdict and writes the report.
suite::ExitStatus conclude(const report::Environment& environment,
                           const suite::Selection& selection,
                           const std::vector<suite::CaseResult>& results,
                           const report::Destination& destination, const std::string& name,
                           bool strict);

}  // namespace optbench::cli
