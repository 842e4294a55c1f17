#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/step/trace/trace.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

// `resume` over restarts and loads: the weights, moments, counts and settings come back as they
// were saved, and the lr goes on from where it was.
void judge_restarts(const subject::Trace& trace, ThreadPool& pool, JobFaults& faults,
                    Findings& findings);

}  // namespace optbench::verify
