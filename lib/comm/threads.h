// Runs ranks as threads of this process, which needs neither MPI nor NCCL.
#pragma once

#include "lib/comm/timeout_budget.h"

namespace optbench::comm {

inline constexpr int kMaxThreadRanks = 1024;

// A rank hangs. Its thread still runs, so the process should exit without unwinding.
class LostRank : public RankError {
 public:
  using RankError::RankError;
};

// Runs body(world) on `ranks` threads, and `tick` periodically on the calling thread. Throws
// RankError or LostRank within the timeout if a rank throws or hangs. A hung thread outlives this
// call, so `body` must own what it uses.
void run_on_threads(int ranks, std::function<void(const Group& world)> body,
                    Seconds timeout = kDefaultTimeout, const std::function<void()>& tick = nullptr);

}  // namespace optbench::comm
