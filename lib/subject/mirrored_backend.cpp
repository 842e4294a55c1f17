#include "lib/subject/mirrored_backend.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "lib/backend/allocation.h"
#include "lib/backend/cuda_backend.h"
#include "lib/comm/staged.h"
#include "lib/subject/forwarding_backend.h"
#include "lib/subject/watched_group.h"

namespace optbench::subject {
namespace {

// A stretch of device memory, and its copy on the host.
class MirrorWindow {
 public:
  MirrorWindow(backend::Backend& device, std::span<std::byte> stretch, Memory host)
      : device_(device), stretch_(stretch), host_(std::move(host)) {}

  const Memory& host() const { return host_; }
  bool is_filled() const { return is_filled_; }

  // Several threads may read and write at once. A read needs a filled window.
  void read(size_t begin, size_t bytes, std::byte* into) const {
    std::memcpy(into, host_.get() + begin, bytes);
  }
  void write(size_t begin, size_t bytes, const std::byte* from) {
    std::memcpy(host_.get() + begin, from, bytes);
    const std::lock_guard lock(written_mutex_);
    written_.emplace_back(begin, begin + bytes);
  }

  // Downloads the window, and keeps what was written to it.
  void fill() {
    if (is_filled_) return;
    const std::vector<std::byte> own(host_.get(),
                                     host_.get() + (written_.empty() ? 0 : stretch_.size()));
    device_.download(stretch_.data(), stretch_.size(), host_.get());
    for (const auto& [begin, end] : written_)
      std::memcpy(host_.get() + begin, own.data() + begin, end - begin);
    is_filled_ = true;
  }

  // Uploads what was written. Many runs, such as those of small tensors with padding between them,
  // go in one copy, for which the gaps are downloaded first.
  void flush() {
    constexpr size_t kMostRuns = 8;
    std::vector<Run> runs = joined_runs();
    if (runs.size() > kMostRuns) fill();
    if (is_filled_ && !runs.empty()) runs = {Run{runs.front().first, runs.back().second}};
    for (const auto& [begin, end] : runs)
      device_.upload(host_.get() + begin, end - begin, stretch_.data() + begin);
    written_.clear();
  }

 private:
  using Run = std::pair<size_t, size_t>;  // where it begins and ends

  std::vector<Run> joined_runs() {
    std::ranges::sort(written_);
    std::vector<Run> runs;
    for (const Run& run : written_) {
      if (runs.empty() || run.first > runs.back().second) runs.push_back(run);
      runs.back().second = std::max(runs.back().second, run.second);
    }
    return runs;
  }

  backend::Backend& device_;
  std::span<std::byte> stretch_;
  Memory host_;
  bool is_filled_ = false;
  std::mutex written_mutex_;
  std::vector<Run> written_;
};

class MirroredBackend final : public ForwardingBackend,
                              public std::enable_shared_from_this<MirroredBackend> {
 public:
  MirroredBackend(const std::shared_ptr<Backend>& device, size_t window_bytes)
      : ForwardingBackend(device), device_(device), window_bytes_(window_bytes) {}

  const std::shared_ptr<Backend>& device() const { return device_; }

  Memory allocate(size_t bytes) override {
    Memory memory = device_->allocate(bytes);
    const std::lock_guard lock(mutex_);
    allocations_[memory.get()] = bytes;
    return {memory.get(),
            [self = shared_from_this(), memory](std::byte* base) { self->forget(base); }};
  }

  void upload(const void* host, size_t bytes, void* device) override {
    const auto write = [&](MirrorWindow& window, size_t begin, size_t count, size_t done) {
      window.write(begin, count, static_cast<const std::byte*>(host) + done);
    };
    if (!for_each_window(device, bytes, /*reads=*/false, write))
      device_->upload(host, bytes, device);
  }

  void download(const void* device, size_t bytes, void* host) override {
    const auto read = [&](const MirrorWindow& window, size_t begin, size_t count, size_t done) {
      window.read(begin, count, static_cast<std::byte*>(host) + done);
    };
    if (!for_each_window(device, bytes, /*reads=*/true, read))
      device_->download(device, bytes, host);
  }

  // A step that is timed makes its own copies, as it would in a trainer.
  void start_timing() override {
    before_work();
    is_timing_ = true;
    device_->start_timing();
  }

  std::vector<backend::TimedRange> stop_timing() override {
    is_timing_ = false;
    return device_->stop_timing();
  }

  std::unique_ptr<backend::StepPlan> plan(std::vector<kernels::TensorWork> tensors,
                                          std::vector<kernels::CastWork> casts) override {
    return std::make_unique<Plan>(*this, device_->plan(std::move(tensors), std::move(casts)));
  }

  void before_work() override {
    const std::lock_guard lock(mutex_);
    while (!opened_.empty()) close_oldest();
  }

 private:
  class Plan final : public backend::StepPlan {
   public:
    Plan(MirroredBackend& owner, std::unique_ptr<StepPlan> plan)
        : owner_(owner), plan_(std::move(plan)) {}

    void launch(std::span<const kernels::TensorInput> inputs,
                std::span<const kernels::Coefficients> rules,
                const kernels::NormRequest& norm) override {
      owner_.before_work();
      plan_->launch(inputs, rules, norm);
    }

    void update_one(size_t tensor, const void* grad, const kernels::Coefficients& rule,
                    float grad_scale) override {
      owner_.before_work();
      plan_->update_one(tensor, grad, rule, grad_scale);
    }

    kernels::StepOutcome wait() override { return plan_->wait(); }

    kernels::PartialNorm sum_squares(std::span<const kernels::TensorInput> inputs) override {
      owner_.before_work();
      return plan_->sum_squares(inputs);
    }

    kernels::ExactSum sum_squares_exactly(std::span<const kernels::TensorInput> inputs) override {
      owner_.before_work();
      return plan_->sum_squares_exactly(inputs);
    }

   private:
    MirroredBackend& owner_;
    std::unique_ptr<StepPlan> plan_;
  };

  // The allocation that holds all of a range; empty if there is none.
  std::span<std::byte> allocation_with(const std::byte* first, size_t bytes) {
    const std::shared_lock lock(mutex_);
    auto entry = allocations_.upper_bound(first);
    if (entry == allocations_.begin()) return {};
    const auto& [base, size] = *--entry;
    return first + bytes <= base + size ? std::span(base, size) : std::span<std::byte>();
  }

  // Calls copy(window, begin, count, done) for each window's part of a range, where `done` bytes of
  // the range come before that part. Returns false if the range is not mirrored.
  template <class Copy>
  bool for_each_window(const void* device, size_t bytes, bool reads, const Copy& copy) {
    const auto* first = static_cast<const std::byte*>(device);
    const std::span<std::byte> allocation = allocation_with(first, bytes);
    if (allocation.empty() || is_timing_) return false;
    for (size_t done = 0; done < bytes;) {
      const size_t offset = static_cast<size_t>(first - allocation.data()) + done;
      const size_t begin = offset % window_bytes_;
      const size_t count = std::min(bytes - done, window_bytes_ - begin);
      use_window(allocation, offset - begin, reads,
                 [&](MirrorWindow& window) { copy(window, begin, count, done); });
      done += count;
    }
    return true;
  }

  template <class Use>
  void use_window(std::span<std::byte> allocation, size_t offset, bool reads, const Use& use) {
    {
      const std::shared_lock lock(mutex_);
      const auto found = windows_.find(allocation.data() + offset);
      if (found != windows_.end() && (!reads || found->second.is_filled()))
        return use(found->second);
    }
    const std::lock_guard lock(mutex_);
    MirrorWindow& window = open(allocation, offset);
    if (reads) window.fill();
    use(window);
  }

  // The caller of open, host_memory_for and close_oldest must hold mutex_ alone.
  MirrorWindow& open(std::span<std::byte> allocation, size_t offset) {
    std::byte* const start = allocation.data() + offset;
    if (const auto found = windows_.find(start); found != windows_.end()) return found->second;
    if (opened_.size() == kMostWindows) close_oldest();
    const size_t capacity = std::min(window_bytes_, allocation.size());
    const std::span stretch(start, std::min(capacity, allocation.size() - offset));
    const auto entry = windows_.try_emplace(start, *device_, stretch, host_memory_for(capacity));
    opened_.emplace_back(start, capacity);
    return entry.first->second;
  }

  // Pinning takes far longer than a copy, so the memory of closed windows is used again.
  Memory host_memory_for(size_t capacity) {
    if (const auto spare = spare_.find(capacity); spare != spare_.end())
      return spare_.extract(spare).mapped();
    if (opened_.size() + spare_.size() == kMostWindows) spare_.erase(spare_.begin());
    return backend::pin_host_memory(capacity, gpu_);
  }

  void close_oldest() {
    const auto [start, capacity] = opened_.front();
    MirrorWindow& window = windows_.at(start);
    window.flush();
    spare_.emplace(capacity, window.host());
    windows_.erase(start);
    opened_.pop_front();
  }

  void forget(std::byte* base) {
    const std::lock_guard lock(mutex_);
    std::byte* const end = base + allocations_.extract(base).mapped();
    const auto is_within = [&](const auto& entry) {
      return entry.first >= base && entry.first < end;
    };
    std::erase_if(windows_, is_within);
    std::erase_if(opened_, is_within);
  }

  std::shared_ptr<Backend> device_;
  int gpu_ = backend::current_cuda_device();
  size_t window_bytes_;
  std::atomic<bool> is_timing_ = false;
  // Shared for a copy to or from an open window, and held alone for all else.
  std::shared_mutex mutex_;
  std::map<std::byte*, size_t, std::less<>> allocations_;  // the size of each
  std::map<std::byte*, MirrorWindow> windows_;             // by where they start on the device
  std::deque<std::pair<std::byte*, size_t>> opened_;  // their starts and capacities, oldest first
  std::multimap<size_t, Memory> spare_;               // by capacity
};

}  // namespace

std::shared_ptr<backend::Backend> with_host_mirrors(std::shared_ptr<backend::Backend> device,
                                                    size_t window_bytes) {
  if (!device->free_device_bytes() || backend::separates_arrays()) return device;
  return std::make_shared<MirroredBackend>(device, window_bytes);
}

comm::Group past_host_mirrors(comm::Group group,
                              const std::shared_ptr<backend::Backend>& mirrored) {
  const auto mirrors = std::dynamic_pointer_cast<MirroredBackend>(mirrored);
  if (!mirrors) return group;
  return std::make_shared<WatchedGroup>(
      comm::for_backend(std::move(group), mirrors->device()),
      [mirrors](const Call& /*call*/, const std::function<void()>& proceed) {
        mirrors->before_work();
        proceed();
      });
}

}  // namespace optbench::subject
