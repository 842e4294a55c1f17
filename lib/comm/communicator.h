// A group of ranks, and the collectives among them.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace optbench::comm {

using Seconds = std::chrono::duration<double>;

// Some rank failed, or did not come in time. No group of its world can be used again.
class RankError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Each communicator chooses its own order of additions, so the bits of a sum may differ.
enum class Reduction : uint8_t { sum_fp32, sum_bf16, sum_fp16, max_uint32 };

inline size_t bytes_of(Reduction reduction, size_t count) {
  return count * (reduction == Reduction::sum_bf16 || reduction == Reduction::sum_fp16 ? 2 : 4);
}

inline std::byte* bytes_at(void* data) { return static_cast<std::byte*>(data); }

struct Message {
  int peer = 0;  // a rank within the group, possibly the caller's own
  void* data = nullptr;
  size_t bytes = 0;
};

struct Membership {
  std::string name;
  int rank = 0;
  std::vector<int> world_ranks;
};

class Communicator;
using Group = std::shared_ptr<Communicator>;

// Every member must make the same calls in the same order, from one thread. A call returns once its
// buffers may be reused, or throws RankError. `what` names the collective in that error.
class Communicator {
 public:
  explicit Communicator(Membership membership) : membership_(std::move(membership)) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  const Membership& membership() const { return membership_; }
  int rank() const { return membership_.rank; }
  int size() const { return static_cast<int>(membership_.world_ranks.size()); }

  // "threads", "mpi" or "nccl".
  virtual std::string kind() const = 0;
  // The same group for buffers in host memory; a communicator that takes those returns itself.
  virtual Communicator& host() { return *this; }

  // Groups the ranks that pass the same color, by key and then rank. A negative color gives null.
  virtual Group split(const std::string& name, int color, int key) = 0;

  // Messages between two ranks are matched in the order listed. Either list may be empty.
  virtual void exchange(std::string_view what, std::span<const Message> sends,
                        std::span<const Message> receives) = 0;
  // These collectives work in place. For all_gather and reduce_scatter, `data` holds one equal part
  // for each rank, end to end.
  virtual void all_gather(std::string_view what, void* data, size_t part_bytes) = 0;
  virtual void reduce_scatter(std::string_view what, void* data, size_t part_count,
                              Reduction reduction) = 0;
  virtual void all_reduce(std::string_view what, void* data, size_t count, Reduction reduction) = 0;

  // Polls until `done`, with the same timeout and failure detection as a collective.
  virtual void wait_until(std::string_view what, const std::function<bool()>& done) = 0;
  // Makes every rank's collectives fail. Returns the first known cause, perhaps another rank's.
  virtual std::string abort(const std::string& cause) = 0;

 protected:
  // Collective. This rank's membership after `split`, which has no ranks if the color is negative.
  Membership agree_on_split(const std::string& name, int color, int key);
  // Names a collective and this group, as in "the norm over dp_cp".
  std::string describe(std::string_view what) const;

 private:
  Membership membership_;
};

// Returns "rank 3 failed: CAUSE", or just the cause if it already names a rank.
std::string blame(int rank, const std::string& cause);

// Returns text such as "rank 3" or "ranks 1, 4, 5"; a long list is cut short.
std::string rank_list(const std::vector<int>& ranks);

}  // namespace optbench::comm
