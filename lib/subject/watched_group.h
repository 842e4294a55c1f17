// A communicator that shows each collective to a watcher, which may corrupt it or count its bytes.
#pragma once

#include "lib/comm/communicator.h"

namespace optbench::subject {

struct Call {
  std::string_view what;
  int world_rank;
  size_t sent_bytes;                   // what a ring would send to other ranks
  void* result;                        // the first buffer that this rank receives into, if any
  std::span<std::byte> own_part = {};  // this rank's input to an all-gather
};

// A watcher must call `proceed` for the collective to happen.
using Watcher = std::function<void(const Call& call, const std::function<void()>& proceed)>;

class WatchedGroup final : public comm::Communicator {
 public:
  WatchedGroup(comm::Group inner, Watcher watcher)
      : Communicator(inner->membership()), inner_(std::move(inner)), watcher_(std::move(watcher)) {}

  std::string kind() const override { return inner_->kind(); }
  Communicator& host() override { return &inner_->host() == inner_.get() ? *this : inner_->host(); }

  comm::Group split(const std::string& name, int color, int key) override {
    comm::Group part = inner_->split(name, color, key);
    return part ? std::make_shared<WatchedGroup>(std::move(part), watcher_) : nullptr;
  }

  void exchange(std::string_view what, std::span<const comm::Message> sends,
                std::span<const comm::Message> receives) override {
    size_t bytes = 0;
    for (const comm::Message& message : sends) bytes += message.peer == rank() ? 0 : message.bytes;
    watch(what, bytes, receives.empty() ? nullptr : receives.front().data,
          [&] { inner_->exchange(what, sends, receives); });
  }

  void all_gather(std::string_view what, void* data, size_t part_bytes) override {
    watch(what, others() * part_bytes, data, [&] { inner_->all_gather(what, data, part_bytes); },
          {static_cast<std::byte*>(data) + static_cast<size_t>(rank()) * part_bytes, part_bytes});
  }

  void reduce_scatter(std::string_view what, void* data, size_t count,
                      comm::Reduction reduction) override {
    const size_t bytes = bytes_of(reduction, count);
    watch(what, others() * bytes,
          static_cast<std::byte*>(data) + static_cast<size_t>(rank()) * bytes,
          [&] { inner_->reduce_scatter(what, data, count, reduction); });
  }

  void all_reduce(std::string_view what, void* data, size_t count,
                  comm::Reduction reduction) override {
    const size_t bytes = bytes_of(reduction, count);
    watch(what, 2 * (bytes - bytes / (others() + 1)), data,
          [&] { inner_->all_reduce(what, data, count, reduction); });
  }

  void wait_until(std::string_view what, const std::function<bool()>& done) override {
    inner_->wait_until(what, done);
  }
  std::string abort(const std::string& cause) override { return inner_->abort(cause); }

 private:
  size_t others() const { return static_cast<size_t>(size() - 1); }

  void watch(std::string_view what, size_t bytes, void* result,
             const std::function<void()>& proceed, std::span<std::byte> own_part = {}) const {
    watcher_({what, membership().world_ranks[static_cast<size_t>(rank())], bytes, result, own_part},
             proceed);
  }

  comm::Group inner_;
  Watcher watcher_;
};

}  // namespace optbench::subject
