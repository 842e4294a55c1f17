#pragma once

#include "lib/step/trace/trace.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

// Holds each group's lr, and the scheduler's position, to those at the restart's source.
// `now` is rank 0's state, since that rank logs the lr.
void judge_restored_schedule(const subject::Trace& trace, const subject::Restart& restart,
                             const subject::TraceFile& now, JobFaults& faults);

}  // namespace optbench::verify
