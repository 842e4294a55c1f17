// Compares the state and the lr schedule that a job resumes with against those that were saved.
#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/step/trace/trace.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

inline constexpr const char* kLostState = "the optimizer's state was lost";

struct RestoredFiles {
  const subject::Trace& trace;
  const subject::Restart& restart;
  const subject::TraceFile& saved;
  const subject::TraceFile& now;
  ThreadPool& pool;
};

// Words such as "the restart before step 503".
std::string name_of(const subject::Restart& restart);

// Holds one rank's resumed state to the saved one, and gives the number of values compared. If the
// restart's source is not exact, only gross losses are looked for: fresh moments, a count of zero,
// rounded weights, and a change in a setting that was constant.
int64_t judge_restored_state(const RestoredFiles& files, JobFaults& faults);

// Holds each group's lr, and the scheduler's position, to those at the restart's source.
// `now` is rank 0's state, since that rank logs the lr.
void judge_restored_schedule(const subject::Trace& trace, const subject::Restart& restart,
                             const subject::TraceFile& now, JobFaults& faults);

}  // namespace optbench::verify
