#pragma once

#include <memory>

#include "lib/step/trace/trace_source.h"
#include "lib/verify/check.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

// `resume` in a trace: unless it was edited, each iteration starts where the last one ended, with
// the next count, and with each parameter the cast of its master.
std::unique_ptr<Check> make_continuity_check(const subject::TraceSource& source, JobFaults& faults);

}  // namespace optbench::verify
