// What `check` and `diff` print.
#pragma once

#include "lib/run/case_result.h"
#include "lib/verify/trace_diff.h"

namespace optbench::report {

// Its status, what it holds, and each check's value.
std::string trace_text(size_t number, const suite::CaseResult& result, bool colour);

std::string diff_text(const verify::TraceDifference& difference);

}  // namespace optbench::report
