#pragma once

#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>
#include <future>

#include "lib/comm/timeout_budget.h"

namespace optbench::comm {

inline constexpr int kNoVerdict = 3;

// A watchdog for the few MPI calls that cannot be polled. If it is not destroyed in time, the
// process exits, and the launcher ends the rest of the job.
class Deadline {
 public:
  // The limit is longer than a polled wait's, so that ranks which can name the lost one go first.
  Deadline(const TimeoutBudget& patience, std::string what)
      : watcher_([limit = patience.wait + 2 * patience.grace, what = std::move(what),
                  met = met_.get_future()] {
          if (met.wait_for(limit) == std::future_status::ready) return;
          fmt::print(stderr, "optbench: a rank did not answer within {:.3g} s; {}\n",
                     Seconds(limit).count(), what);
          std::_Exit(kNoVerdict);
        }) {}
  Deadline(const Deadline&) = delete;
  Deadline& operator=(const Deadline&) = delete;

  ~Deadline() {
    met_.set_value();
    watcher_.join();
  }

 private:
  std::promise<void> met_;
  std::thread watcher_;
};

}  // namespace optbench::comm
