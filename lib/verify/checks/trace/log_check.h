#pragma once

#include "lib/step/trace/trace.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

// Judges what a job's log says of all its steps: its skips, loss scale and lr, and how it ended.
void judge_log(const subject::Trace& trace, JobFaults& faults, Findings& findings);

}  // namespace optbench::verify
