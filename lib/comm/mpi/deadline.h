#pragma once

#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>
#include <future>

#include "lib/comm/patience.h"

namespace optbench::comm {

inline constexpr int kNoVerdict = 3;

// For the few MPI calls that have no form that can be polled. If this outlives its time, the
// process exits, and the launcher ends the rest of the job.
class Deadline {
 public:
  // It is later than a polled wait's, which can name the lost rank.
  Deadline(const Patience& patience, std::string what)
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
