// A case with a fault: the hooks that plant it in the library, and its verdict.
#pragma once

#include "lib/run/case_result.h"
#include "lib/run/run_options.h"

namespace optbench::suite {

// One rank's options, with the case's fault if it has one.
RunOptions with_fault(RunOptions options, const CaseConfig& config, int rank);

// The same case with no fault.
Case control_of(const Case& test);
// One step of it, judged as upstream tests do.
Case usual_test_of(const Case& test);

// It is xfail if the fault's check failed and the control passed; otherwise it fails.
void settle_fault(const CaseResult& control, const CaseResult& usual, CaseResult& result);

}  // namespace optbench::suite
