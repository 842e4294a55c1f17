// What to do after a case that did not pass.
#pragma once

#include <string>

#include "lib/report/terminal/text_layout.h"
#include "lib/run/case_result.h"
#include "lib/verify/next_step.h"

namespace optbench::report {

// A "next:" paragraph with the remedy, and under it the flag that declares the behaviour instead.
std::string next_text(const verify::NextStep& step, LayOut lay_out = &paragraph);

// The same for each way in which the case failed, or for its error or its lack of a verdict. Empty
// for any other case.
std::string next_text(const run::CaseResult& result, LayOut lay_out = &paragraph);

}  // namespace optbench::report
