// Where the thread ranks of one world wait for each other, and are watched.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <map>
#include <mutex>
#include <optional>

#include "lib/comm/patience.h"

namespace optbench::comm {

// What one rank brings to a collective. It is a copy, so a rank that fails and frees its buffers
// cannot pull them from under the others.
struct Parcel {
  struct Letter {
    int peer;
    size_t offset;
    size_t bytes;
  };

  std::vector<std::byte> bytes;
  std::vector<Letter> letters = {};
};

class MeetingPlace {
 public:
  MeetingPlace(int ranks, Seconds timeout);

  // Gives all members' parcels, once each has come with the same `what`. `group` tells this group
  // from every other.
  std::shared_ptr<const std::vector<Parcel>> meet(const std::string& group,
                                                  const Membership& members,
                                                  const std::string& what, Parcel parcel);
  void wait_until(int rank, const std::string& what, const std::function<bool()>& done);
  std::string abort(int rank, const std::string& cause);
  // A rank's body has ended.
  void leave(int rank);

  struct Ending {
    std::optional<std::string> failure;
    bool all_left;
  };
  // For the thread that started the ranks. It calls `tick` several times a second.
  Ending watch(const std::function<void()>& tick);

 private:
  struct Rank {
    std::condition_variable wake;
    std::string waiting_in;  // empty while it works
    bool left = false;
  };
  struct Meeting {
    std::string what;
    int first_rank = 0;
    size_t arrived = 0;
    std::vector<Parcel> parcels;
  };

  // These need the lock.
  const std::string& fail(const std::string& cause);
  std::string diagnosis() const;
  bool is_stuck() const;

  const Patience patience_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Rank> ranks_;
  std::map<std::string, std::shared_ptr<Meeting>> meetings_;  // by group
  size_t left_ = 0;
  size_t meeting_ = 0;  // ranks that wait in one
  Clock::time_point last_arrival_ = Clock::now();
  Clock::time_point failed_at_;
  std::optional<std::string> failure_;
};

}  // namespace optbench::comm
