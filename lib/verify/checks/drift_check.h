// `drift`: the accumulated update is within --max-drift of the FP32 run's, in relative L2 norm, and
// no tensor's is far outside it. A run too short for lossy state to settle can fail, but not pass.
#pragma once

#include <cstdint>
#include <string>

#include "lib/verify/check.h"

namespace optbench::verify {

// The check keeps the first weights, and the subject's too where a lossy master rounds them.
inline int drift_bytes_per_element(const Storage& storage) {
  return storage.has(Slot::master) && !storage.format(Slot::master).lossless() ? 8 : 4;
}

// The updates that a moment with this decay needs to show what its format does to it:
// 5 / (1 - beta), after which less than 1% of its start is left.
int64_t moment_horizon(double beta);
// The horizon of the rule's slowest moment.
int64_t drift_horizon(const Hyperparameters& values);

// Why `drift` has no verdict on a run of `steps`, of which only `updates` were applied.
std::string short_run_reason(int64_t steps, int64_t updates, int64_t horizon);

}  // namespace optbench::verify
