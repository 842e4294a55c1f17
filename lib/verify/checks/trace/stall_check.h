#pragma once

#include <memory>

#include "lib/step/trace/trace_source.h"
#include "lib/verify/check.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

// `movement` in a recorded job: its gradients are not all zero, no finite step is skipped, and each
// tensor that gets a gradient changes.
std::unique_ptr<Check> make_stall_check(const subject::TraceSource& source, JobFaults& faults);

}  // namespace optbench::verify
