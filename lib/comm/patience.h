#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "lib/comm/communicator.h"

namespace optbench::comm {

using Clock = std::chrono::steady_clock;

inline constexpr Seconds kDefaultTimeout{600};

// Divides a timeout so that finding the lost rank, and ending the run, still fit within it.
struct Patience {
  explicit Patience(Seconds timeout)
      : grace(std::chrono::duration_cast<Clock::duration>(std::min(timeout / 12, Seconds(5)))),
        wait(std::chrono::duration_cast<Clock::duration>(timeout) - 4 * grace) {}

  double waited_seconds() const { return Seconds(wait).count(); }

  Clock::duration grace;
  Clock::duration wait;  // for one collective
};

// Between polls. Ranks may outnumber cores, so it yields at once, and sleeps once a wait is long.
inline void rest_after(Clock::duration waited) {
  if (waited < std::chrono::milliseconds(5)) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(
        std::min<Clock::duration>(waited / 50, std::chrono::milliseconds(5)));
  }
}

}  // namespace optbench::comm
