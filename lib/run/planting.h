// A case with a fault: the hooks that plant it in the library, and its verdict.
#pragma once

#include "lib/run/case_result.h"

namespace optbench::run {

// The hooks that plant the case's fault on one rank. They are all empty if it has no fault.
subject::FaultHooks hooks_for(const Case& test, int rank);

// The same case with no fault.
Case control_of(const Case& test);
// One step of the faulty case, judged as upstream tests do: by its first loss and gradient norm.
Case usual_test_of(const Case& test);

// Makes `result` an xfail if the fault's check failed and the control passed, and else a failure.
void settle_fault(const CaseResult& control, const CaseResult& usual, CaseResult& result);

}  // namespace optbench::run
