#include "lib/comm/threads.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "lib/comm/host_reduction.h"
#include "lib/comm/rendezvous.h"
#include "lib/comm/staged.h"
#include "lib/core/errors.h"

namespace optbench::comm {
namespace {

Parcel parcel_of(std::byte* data, size_t bytes) { return {{data, data + bytes}}; }

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(std::shared_ptr<Rendezvous> place, std::string identity, Membership members)
      : Communicator(std::move(members)),
        place_(std::move(place)),
        identity_(std::move(identity)) {}

  std::string kind() const override { return "threads"; }

  Group split(const std::string& name, int color, int key) override {
    Membership part = agree_on_split(name, color, key);
    std::string identity = fmt::format("{}/{}.{}", identity_, splits_++, color);
    if (color < 0) return nullptr;
    return std::make_shared<ThreadCommunicator>(place_, std::move(identity), std::move(part));
  }

  void exchange(std::string_view what, std::span<const Message> sends,
                std::span<const Message> receives) override {
    Parcel own;
    size_t total = 0;
    for (const Message& message : sends) total += message.bytes;
    own.bytes.reserve(total);
    for (const Message& message : sends) {
      own.letters.push_back({message.peer, own.bytes.size(), message.bytes});
      own.bytes.insert(own.bytes.end(), bytes_at(message.data),
                       bytes_at(message.data) + message.bytes);
    }
    const auto parcels = meet(what, std::move(own));
    std::vector<size_t> read(parcels->size());
    const auto next_letter = [&](size_t peer) -> const Parcel::Letter* {
      const std::vector<Parcel::Letter>& letters = (*parcels)[peer].letters;
      while (read[peer] < letters.size()) {
        if (letters[read[peer]++].peer == rank()) return &letters[read[peer] - 1];
      }
      return nullptr;
    };
    for (const Message& message : receives) {
      const auto peer = static_cast<size_t>(message.peer);
      const Parcel::Letter* letter = peer < read.size() ? next_letter(peer) : nullptr;
      if (letter == nullptr || letter->bytes != message.bytes) fail_to_match(what);
      std::copy_n((*parcels)[peer].bytes.data() + letter->offset, message.bytes,
                  bytes_at(message.data));
    }
    for (size_t peer = 0; peer < read.size(); ++peer) {
      if (next_letter(peer) != nullptr) fail_to_match(what);
    }
  }

  // It takes rounds, so that the parcels stay small. The last round is always a short one, and so
  // ranks whose parts differ in size disagree in some round.
  void all_gather(std::string_view what, void* data, size_t part_bytes) override {
    for (size_t at = 0; at <= part_bytes; at += kHostRoundBytes) {
      const auto stretch_of = [&](size_t part) { return bytes_at(data) + part * part_bytes + at; };
      const auto parcels = meet_alike(
          what, parcel_of(stretch_of(own_part()), std::min(kHostRoundBytes, part_bytes - at)));
      for (size_t part = 0; part < parcels->size(); ++part) {
        if (part != own_part()) std::ranges::copy((*parcels)[part].bytes, stretch_of(part));
      }
    }
  }

  void reduce_scatter(std::string_view what, void* data, size_t part_count,
                      Reduction reduction) override {
    const size_t part_bytes = bytes_of(reduction, part_count);
    const auto parcels =
        meet_alike(what, parcel_of(bytes_at(data), static_cast<size_t>(size()) * part_bytes));
    reduce_as_a_ring(*parcels, own_part() + 1, own_part() * part_bytes, part_count, reduction,
                     data);
  }

  void all_reduce(std::string_view what, void* data, size_t count, Reduction reduction) override {
    const auto parcels = meet_alike(what, parcel_of(bytes_at(data), bytes_of(reduction, count)));
    reduce_as_a_ring(*parcels, 0, 0, count, reduction, data);
  }

  void wait_until(std::string_view what, const std::function<bool()>& done) override {
    place_->wait_until(world_rank(), describe(what), done);
  }

  std::string abort(const std::string& cause) override {
    return place_->abort(world_rank(), cause);
  }

 private:
  using Parcels = std::shared_ptr<const std::vector<Parcel>>;

  size_t own_part() const { return static_cast<size_t>(rank()); }
  int world_rank() const { return membership().world_ranks[own_part()]; }

  Parcels meet(std::string_view what, Parcel own) {
    return place_->meet(identity_, membership(), describe(what), std::move(own));
  }

  Parcels meet_alike(std::string_view what, Parcel own) {
    const size_t bytes = own.bytes.size();
    Parcels parcels = meet(what, std::move(own));
    for (const Parcel& parcel : *parcels) {
      if (parcel.bytes.size() != bytes) fail_to_match(what);
    }
    return parcels;
  }

  [[noreturn]] void fail_to_match(std::string_view what) {
    throw RankError(
        abort(fmt::format("its buffers in {} do not match the others'", describe(what))));
  }

  // Adds one rank's values after another, from rank `start` on, as NCCL's ring does.
  static void reduce_as_a_ring(const std::vector<Parcel>& parcels, size_t start, size_t offset,
                               size_t count, Reduction reduction, void* data) {
    const auto part = [&](size_t turn) {
      return parcels[(start + turn) % parcels.size()].bytes.data() + offset;
    };
    std::copy_n(part(0), bytes_of(reduction, count), bytes_at(data) + offset);
    for (size_t turn = 1; turn < parcels.size(); ++turn)
      reduce_into(reduction, bytes_at(data) + offset, part(turn), count);
  }

  std::shared_ptr<Rendezvous> place_;
  std::string identity_;
  int splits_ = 0;
};

void run_rank(const std::shared_ptr<Rendezvous>& place, int rank, int ranks,
              const std::function<void(const Group&)>& body) {
  try {
    Membership members{"the world", rank, std::vector<int>(static_cast<size_t>(ranks))};
    std::iota(members.world_ranks.begin(), members.world_ranks.end(), 0);
    body(std::make_shared<ThreadCommunicator>(place, "", std::move(members)));
  } catch (const std::bad_alloc&) {
    place->abort(rank, "out of memory");
  } catch (const std::exception& error) {
    place->abort(rank, error.what());
  } catch (...) {
    place->abort(rank, "it threw something that is no std::exception");
  }
  place->leave(rank);
}

}  // namespace

void run_on_threads(int ranks, std::function<void(const Group& world)> body, Seconds timeout,
                    const std::function<void()>& tick) {
  if (ranks < 1 || ranks > kMaxThreadRanks)
    throw InputError(
        fmt::format("threads can stand for 1 to {} ranks, not {}", kMaxThreadRanks, ranks));
  const auto place = std::make_shared<Rendezvous>(ranks, timeout);
  const auto shared_body = std::make_shared<const decltype(body)>(std::move(body));
  std::vector<std::thread> threads;
  threads.reserve(static_cast<size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank) {
    try {
      threads.emplace_back([=] { run_rank(place, rank, ranks, *shared_body); });
    } catch (const std::system_error& error) {
      place->abort(rank, fmt::format("cannot start its thread: {}", error.what()));
      place->leave(rank);
    }
  }
  const Rendezvous::Ending ending = place->watch([&] {
    try {
      if (tick) tick();
    } catch (const std::exception& error) {
      place->abort(0, error.what());
    }
  });
  for (std::thread& thread : threads) ending.all_left ? thread.join() : thread.detach();
  if (!ending.all_left) throw LostRank(ending.failure.value());
  if (ending.failure) throw RankError(*ending.failure);
}

}  // namespace optbench::comm
