#pragma once

#include <memory>

#include "lib/step/trace/trace_source.h"
#include "lib/verify/check.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

// `grad_norm` in a trace: each rank's norm is the logical gradient's, the gradient is clipped by
// it, and one that is not finite is skipped.
std::unique_ptr<Check> make_trace_norm_check(const subject::TraceSource& source, JobFaults& faults);

}  // namespace optbench::verify
