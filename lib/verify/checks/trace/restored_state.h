// Compares the state that one rank resumes with against the one that was saved.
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

// As "the restart before step 503".
std::string name_of(const subject::Restart& restart);

// Gives the number of values that it compared. Where the restart's source is not exact, it looks
// only for what is lost from any state: fresh moments, a count of zero, rounded weights, and a
// setting that was constant.
int64_t judge_restored_state(const RestoredFiles& files, JobFaults& faults);

}  // namespace optbench::verify
