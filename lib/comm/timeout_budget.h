// Timeouts and polling, shared by the communicators.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "lib/comm/communicator.h"

namespace optbench::comm {

using Clock = std::chrono::steady_clock;

inline constexpr Seconds kDefaultTimeout{600};

// Splits a timeout into the wait for a collective and four grace periods, in which the lost rank is
// found and the run is ended.
struct TimeoutBudget {
  explicit TimeoutBudget(Seconds timeout)
      : grace(std::chrono::duration_cast<Clock::duration>(std::min(timeout / 12, Seconds(5)))),
        wait(std::chrono::duration_cast<Clock::duration>(timeout) - 4 * grace) {}

  double waited_seconds() const { return Seconds(wait).count(); }

  Clock::duration grace;
  Clock::duration wait;
};

// Pauses between polls. Ranks may outnumber cores, so even a short wait yields; a long one sleeps.
inline void pause_between_polls(Clock::duration waited) {
  if (waited < std::chrono::milliseconds(5)) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(
        std::min<Clock::duration>(waited / 50, std::chrono::milliseconds(5)));
  }
}

}  // namespace optbench::comm
