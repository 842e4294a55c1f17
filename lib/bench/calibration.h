#pragma once

#include <cstdint>

#include "lib/core/host/thread_pool.h"

namespace optbench::bench {

// Two runs are compared through their calibrations, so any change to this loop or to the roofline's
// needs a new version.
inline constexpr int kCalibrationVersion = 1;

// The time of a fixed loop that keeps the vector units busy and stays in L1: what a slower clock,
// or a neighbour on the core, does to arithmetic. Its length follows `elements`, within limits.
double arithmetic_seconds(int64_t elements, ThreadPool& pool);

}  // namespace optbench::bench
