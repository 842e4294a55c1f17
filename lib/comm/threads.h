// Ranks as threads of this process. It needs nothing installed.
#pragma once

#include "lib/comm/patience.h"

namespace optbench::comm {

inline constexpr int kMaxThreadRanks = 1024;

// A rank never came back. Its thread still runs, so the process should end without unwinding.
class LostRank : public RankError {
 public:
  using RankError::RankError;
};

// Runs body(world) on each of `ranks` threads, and `tick` on this one now and then. If one throws
// or hangs, it throws RankError or LostRank within the timeout. So `body` must own what it uses.
void run_on_threads(int ranks, std::function<void(const Group& world)> body,
                    Seconds timeout = kDefaultTimeout, const std::function<void()>& tick = nullptr);

}  // namespace optbench::comm
