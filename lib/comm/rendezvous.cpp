#include "lib/comm/rendezvous.h"

#include <fmt/format.h>

namespace optbench::comm {

Rendezvous::Rendezvous(int ranks, Seconds timeout)
    : patience_(timeout), ranks_(static_cast<size_t>(ranks)) {}

std::shared_ptr<const std::vector<Parcel>> Rendezvous::meet(const std::string& group,
                                                            const Membership& members,
                                                            const std::string& what,
                                                            Parcel parcel) {
  const size_t size = members.world_ranks.size();
  const int rank = members.world_ranks[static_cast<size_t>(members.rank)];
  Rank& self = ranks_[static_cast<size_t>(rank)];
  std::unique_lock lock(mutex_);
  if (failure_) throw RankError(*failure_);
  last_arrival_ = Clock::now();
  std::shared_ptr<Meeting>& open = meetings_[group];
  if (!open) open = std::make_shared<Meeting>(Meeting{what, rank, 0, std::vector<Parcel>(size)});
  const std::shared_ptr<Meeting> meeting = open;
  if (meeting->what != what) {
    throw RankError(fail(fmt::format("rank {} called {} where rank {} called {}", rank, what,
                                     meeting->first_rank, meeting->what)));
  }
  meeting->parcels[static_cast<size_t>(members.rank)] = std::move(parcel);
  self.waiting_in = what;
  ++waiting_;
  if (++meeting->arrived == size) {
    meetings_.erase(group);
    waiting_ -= size;
    for (const int member : members.world_ranks) {
      ranks_[static_cast<size_t>(member)].waiting_in.clear();
      ranks_[static_cast<size_t>(member)].wake.notify_one();
    }
  } else if (is_stuck() || !self.wake.wait_for(lock, patience_.wait, [&] {
               return meeting->arrived == size || failure_;
             })) {
    fail(diagnosis());
  }
  if (meeting->arrived < size) throw RankError(failure_.value());
  return {meeting, &meeting->parcels};
}

void Rendezvous::wait_until(int rank, const std::string& what, const std::function<bool()>& done) {
  std::string& waiting_in = ranks_[static_cast<size_t>(rank)].waiting_in;
  for (const Clock::time_point start = Clock::now();; pause_between_polls(Clock::now() - start)) {
    const bool is_done = done();
    const std::lock_guard lock(mutex_);
    if (is_done) {
      waiting_in.clear();
      last_arrival_ = Clock::now();
      return;
    }
    waiting_in = what;
    if (failure_ || Clock::now() - start > patience_.wait) throw RankError(fail(diagnosis()));
  }
}

std::string Rendezvous::abort(int rank, const std::string& cause) {
  const std::lock_guard lock(mutex_);
  return fail(blame(rank, cause));
}

void Rendezvous::leave(int rank) {
  const std::lock_guard lock(mutex_);
  ranks_[static_cast<size_t>(rank)].left = true;
  ++left_;
  last_arrival_ = Clock::now();
  if (is_stuck()) fail(diagnosis());
  changed_.notify_all();
}

Rendezvous::Ending Rendezvous::watch(const std::function<void()>& tick) {
  constexpr std::chrono::milliseconds kTick{50};
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kTick, [&] { return left_ == ranks_.size(); })) {
    // This catches ranks that hang while no other rank is waiting for them.
    if (Clock::now() - last_arrival_ > patience_.wait) fail(diagnosis());
    if (failure_ && Clock::now() - failed_at_ > 2 * patience_.grace) break;
    lock.unlock();
    tick();
    lock.lock();
  }
  return {failure_, left_ == ranks_.size()};
}

const std::string& Rendezvous::fail(const std::string& cause) {
  if (!failure_) {
    failure_ = cause;
    failed_at_ = Clock::now();
    for (Rank& rank : ranks_) rank.wake.notify_one();
  }
  return *failure_;
}

// Whether every rank is waiting or has left, so that no meeting can be completed.
bool Rendezvous::is_stuck() const { return waiting_ > 0 && waiting_ + left_ == ranks_.size(); }

std::string Rendezvous::diagnosis() const {
  std::vector<int> working;
  std::vector<int> left;
  std::map<std::string, std::vector<int>> waiting;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    const Rank& state = ranks_[static_cast<size_t>(rank)];
    if (state.left) {
      left.push_back(rank);
    } else {
      (state.waiting_in.empty() ? working : waiting[state.waiting_in]).push_back(rank);
    }
  }
  std::string text = "no rank can go on";
  if (!working.empty()) {
    text = fmt::format("{} did not answer within {:.3g} s", rank_list(working),
                       patience_.waited_seconds());
  } else if (!left.empty()) {
    text = fmt::format("{} ended early", rank_list(left));
  }
  for (const auto& [what, ranks] : waiting)
    text += fmt::format("; {} waited in {}", rank_list(ranks), what);
  return text;
}

}  // namespace optbench::comm
