// The state that thread ranks share: they meet here for collectives, and hangs are detected here.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <map>
#include <mutex>
#include <optional>

#include "lib/comm/timeout_budget.h"

namespace optbench::comm {

// The data that one rank brings to a collective. It is a copy, so that the other ranks can still
// read it if its sender fails and frees its buffers.
struct Parcel {
  struct Letter {
    int peer;
    size_t offset;
    size_t bytes;
  };

  std::vector<std::byte> bytes;
  std::vector<Letter> letters = {};
};

class Rendezvous {
 public:
  Rendezvous(int ranks, Seconds timeout);

  // Waits until every member has come with the same `what`, and returns all their parcels. `group`
  // is a key that no other group has.
  std::shared_ptr<const std::vector<Parcel>> meet(const std::string& group,
                                                  const Membership& members,
                                                  const std::string& what, Parcel parcel);
  void wait_until(int rank, const std::string& what, const std::function<bool()>& done);
  std::string abort(int rank, const std::string& cause);
  // Records that a rank's thread has finished its work.
  void leave(int rank);

  struct Ending {
    std::optional<std::string> failure;
    bool all_left;
  };
  // Blocks the starting thread until all ranks leave or are given up, calling `tick` every 50 ms.
  Ending watch(const std::function<void()>& tick);

 private:
  struct Rank {
    std::condition_variable wake;
    std::string waiting_in;  // the collective's name; empty while the rank is working
    bool left = false;
  };
  struct Meeting {
    std::string what;
    int first_rank = 0;
    size_t arrived = 0;
    std::vector<Parcel> parcels;
  };

  // The caller of these three must hold mutex_.
  const std::string& fail(const std::string& cause);
  std::string diagnosis() const;
  bool is_stuck() const;

  const TimeoutBudget patience_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Rank> ranks_;
  std::map<std::string, std::shared_ptr<Meeting>> meetings_;  // by group
  size_t left_ = 0;
  size_t waiting_ = 0;  // how many ranks are waiting in a meeting
  Clock::time_point last_arrival_ = Clock::now();
  Clock::time_point failed_at_;
  std::optional<std::string> failure_;
};

}  // namespace optbench::comm
