// What `check` and `diff` print.
#pragma once

#include "lib/run/case_result.h"
#include "lib/verify/diff/trace_diff.h"

namespace optbench::report {

// A trace's status, what the trace holds, and the outcome of each check.
std::string trace_text(size_t number, const run::CaseResult& result, bool colour);

std::string diff_text(const verify::TraceDifference& difference);

}  // namespace optbench::report
