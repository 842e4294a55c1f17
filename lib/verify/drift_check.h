#pragma once

#include <cstdint>
#include <memory>

#include "lib/verify/fp32_run.h"

namespace optbench::verify {

inline constexpr int kDriftBytesPerElement = 8;

// The steps that the slowest moment needs to show what its format does to it: 5 / (1 - beta2), or
// the same of SGD's momentum.
int64_t drift_horizon(const Hyperparameters& values);

// `drift`: the accumulated update is within `max_drift` of the FP32 run's, in relative L2 norm.
std::unique_ptr<Check> make_drift_check(const RunLayout& layout, const Fp32Run& run,
                                        double max_drift);

}  // namespace optbench::verify
