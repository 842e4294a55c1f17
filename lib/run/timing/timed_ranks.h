// A case over ranks, set up for timing. A step lasts as long as its slowest rank's.
#pragma once

#include "lib/run/timing/timed_case.h"

namespace optbench::suite {

// This process's rank. All its calls are collective, and so is this one.
std::unique_ptr<TimedCase> make_timed_rank(const Case& test, const RunOptions& options,
                                           const comm::Group& world);

// All ranks, as threads that sleep between calls.
std::unique_ptr<TimedCase> make_timed_threads(const Case& test, const RunOptions& options);

}  // namespace optbench::suite
