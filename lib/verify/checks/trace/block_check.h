#pragma once

#include <memory>

#include "lib/step/trace/trace_source.h"
#include "lib/verify/check.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

// `step` outside the sample: the sums over each tensor's worst blocks are within their bounds.
std::unique_ptr<Check> make_block_check(const subject::TraceSource& source, JobFaults& faults);

}  // namespace optbench::verify
