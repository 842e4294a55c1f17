#include "lib/comm/staged.h"

#include <algorithm>
#include <climits>
#include <utility>

namespace optbench::comm {
namespace {

class StagedCommunicator final : public Communicator {
 public:
  StagedCommunicator(Group host, std::shared_ptr<backend::Backend> backend, size_t staging_bytes)
      : Communicator(host->membership()),
        host_(std::move(host)),
        backend_(std::move(backend)),
        is_host_memory_(!backend_->free_device_bytes()),
        staging_bytes_(std::min(staging_bytes, parts() * kHostRoundBytes)) {}

  std::string kind() const override { return host_->kind(); }
  Communicator& host() override { return *host_; }

  Group split(const std::string& name, int color, int key) override {
    return for_backend(host_->split(name, color, key), backend_, staging_bytes_);
  }

  // Messages are staged whole. Only the caller knows what its peers send, so it must bound them.
  void exchange(std::string_view what, std::span<const Message> sends,
                std::span<const Message> receives) override {
    if (is_host_memory_) return host_->exchange(what, sends, receives);
    std::vector<Message> staged(sends.begin(), sends.end());
    staged.insert(staged.end(), receives.begin(), receives.end());
    size_t total = 0;
    for (const Message& message : staged) total += message.bytes;
    std::byte* next = staging(total);
    for (Message& message : staged) message.data = std::exchange(next, next + message.bytes);
    const std::span<const Message> incoming = std::span(staged).subspan(sends.size());
    for (size_t i = 0; i < sends.size(); ++i)
      backend_->download(sends[i].data, sends[i].bytes, staged[i].data);
    host_->exchange(what, std::span(staged).first(sends.size()), incoming);
    for (size_t i = 0; i < receives.size(); ++i)
      backend_->upload(incoming[i].data, incoming[i].bytes, receives[i].data);
  }

  void all_gather(std::string_view what, void* data, size_t part_bytes) override {
    // MPI counts a part's bytes in an int.
    if (is_host_memory_ && part_bytes <= INT_MAX) return host_->all_gather(what, data, part_bytes);
    for_each_round(parts(), part_bytes, [&](size_t at, size_t bytes, std::byte* buffer) {
      backend_->download(bytes_at(data) + own_part() * part_bytes + at, bytes,
                         buffer + own_part() * bytes);
      host_->all_gather(what, buffer, bytes);
      for (size_t part = 0; part < parts(); ++part) {
        if (part != own_part())
          backend_->upload(buffer + part * bytes, bytes, bytes_at(data) + part * part_bytes + at);
      }
    });
  }

  void reduce_scatter(std::string_view what, void* data, size_t part_count,
                      Reduction reduction) override {
    const size_t part_bytes = bytes_of(reduction, part_count);
    for_each_round(parts(), part_bytes, [&](size_t at, size_t bytes, std::byte* buffer) {
      for (size_t part = 0; part < parts(); ++part)
        backend_->download(bytes_at(data) + part * part_bytes + at, bytes, buffer + part * bytes);
      host_->reduce_scatter(what, buffer, bytes / bytes_of(reduction, 1), reduction);
      backend_->upload(buffer + own_part() * bytes, bytes,
                       bytes_at(data) + own_part() * part_bytes + at);
    });
  }

  void all_reduce(std::string_view what, void* data, size_t count, Reduction reduction) override {
    for_each_round(1, bytes_of(reduction, count), [&](size_t at, size_t bytes, std::byte* buffer) {
      backend_->download(bytes_at(data) + at, bytes, buffer);
      host_->all_reduce(what, buffer, bytes / bytes_of(reduction, 1), reduction);
      backend_->upload(buffer, bytes, bytes_at(data) + at);
    });
  }

  void wait_until(std::string_view what, const std::function<bool()>& done) override {
    host_->wait_until(what, done);
  }

  std::string abort(const std::string& cause) override { return host_->abort(cause); }

 private:
  size_t parts() const { return static_cast<size_t>(size()); }
  size_t own_part() const { return static_cast<size_t>(rank()); }

  std::byte* staging(size_t bytes) {
    if (staging_.size() < bytes) staging_.resize(bytes);
    return staging_.data();
  }

  // Calls visit(offset, bytes, buffer) for each stretch of the parts that can be staged together.
  template <class Visit>
  void for_each_round(size_t count, size_t part_bytes, Visit visit) {
    const size_t most = std::max<size_t>(staging_bytes_ / count / 4, 1) * 4;
    for (size_t at = 0; at < part_bytes; at += most) {
      const size_t bytes = std::min(most, part_bytes - at);
      visit(at, bytes, staging(count * bytes));
    }
  }

  Group host_;
  std::shared_ptr<backend::Backend> backend_;
  bool is_host_memory_;
  size_t staging_bytes_;
  std::vector<std::byte> staging_;
};

}  // namespace

Group for_backend(Group group, std::shared_ptr<backend::Backend> backend, size_t staging_bytes) {
  if (!group || &group->host() != group.get()) return group;
  return std::make_shared<StagedCommunicator>(std::move(group), std::move(backend), staging_bytes);
}

}  // namespace optbench::comm
