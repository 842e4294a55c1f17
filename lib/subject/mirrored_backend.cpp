#include "lib/subject/mirrored_backend.h"

#include <cstring>
#include <map>
#include <mutex>
#include <vector>

namespace optbench::subject {
namespace {

class MirroredBackend final : public backend::Backend,
                              public std::enable_shared_from_this<MirroredBackend> {
 public:
  explicit MirroredBackend(std::shared_ptr<Backend> device) : device_(std::move(device)) {}

  backend::Description describe() const override { return device_->describe(); }
  std::optional<uint64_t> free_device_bytes() const override {
    return device_->free_device_bytes();
  }

  Memory allocate(size_t bytes) override {
    Memory memory = device_->allocate(bytes);
    const std::lock_guard lock(mutex_);
    if (bytes == 0 || mirrored_bytes_ + bytes > kMirrorBytes) return memory;
    mirrors_[memory.get()].host.resize(bytes);
    mirrored_bytes_ += bytes;
    return {memory.get(),
            [self = shared_from_this(), memory](std::byte* base) { self->forget(base); }};
  }

  void upload(const void* host, size_t bytes, void* device) override {
    if (std::byte* mirror = mirror_of(device, bytes, State::ahead)) {
      std::memcpy(mirror, host, bytes);
    } else {
      device_->upload(host, bytes, device);
    }
  }

  void download(const void* device, size_t bytes, void* host) override {
    if (const std::byte* mirror = mirror_of(device, bytes, State::equal)) {
      std::memcpy(host, mirror, bytes);
    } else {
      device_->download(device, bytes, host);
    }
  }

  void clear(void* device, size_t bytes) override {
    hand_over();
    device_->clear(device, bytes);
  }

  void cast(const kernels::CastWork& work) override {
    hand_over();
    device_->cast(work);
  }

  void begin_range(const char* name) override { device_->begin_range(name); }
  void end_range() override { device_->end_range(); }

  std::unique_ptr<backend::StepPlan> plan(std::vector<kernels::TensorWork> tensors,
                                          std::vector<kernels::CastWork> casts) override {
    return std::make_unique<Plan>(*this, device_->plan(std::move(tensors), std::move(casts)));
  }

 private:
  // Of the host's copy against the device's.
  enum class State : uint8_t { behind, equal, ahead };

  struct Mirror {
    std::vector<std::byte> host;
    State state = State::behind;
  };

  class Plan final : public backend::StepPlan {
   public:
    Plan(MirroredBackend& owner, std::unique_ptr<StepPlan> plan)
        : owner_(owner), plan_(std::move(plan)) {}

    void launch(std::span<const kernels::TensorInput> inputs,
                std::span<const kernels::Coefficients> rules,
                const kernels::NormRequest& norm) override {
      owner_.hand_over();
      plan_->launch(inputs, rules, norm);
    }

    kernels::StepOutcome wait() override { return plan_->wait(); }

   private:
    MirroredBackend& owner_;
    std::unique_ptr<StepPlan> plan_;
  };

  // Null if the range has no mirror. Otherwise the mirror is up to date, and at least `becomes`.
  std::byte* mirror_of(const void* device, size_t bytes, State becomes) {
    const std::lock_guard lock(mutex_);
    const auto* first = static_cast<const std::byte*>(device);
    auto entry = mirrors_.upper_bound(first);
    if (bytes == 0 || entry == mirrors_.begin()) return nullptr;
    auto& [base, mirror] = *--entry;
    if (first + bytes > base + mirror.host.size()) return nullptr;
    if (mirror.state == State::behind)
      device_->download(base, mirror.host.size(), mirror.host.data());
    mirror.state = std::max(mirror.state, becomes);
    return mirror.host.data() + (first - base);
  }

  // Before the device works on its memory.
  void hand_over() {
    const std::lock_guard lock(mutex_);
    for (auto& [base, mirror] : mirrors_) {
      if (mirror.state == State::ahead)
        device_->upload(mirror.host.data(), mirror.host.size(), base);
      mirror.state = State::behind;
    }
  }

  void forget(std::byte* base) {
    const std::lock_guard lock(mutex_);
    mirrored_bytes_ -= mirrors_.extract(base).mapped().host.size();
  }

  std::shared_ptr<Backend> device_;
  std::mutex mutex_;
  std::map<std::byte*, Mirror, std::less<>> mirrors_;
  size_t mirrored_bytes_ = 0;
};

}  // namespace

std::shared_ptr<backend::Backend> with_host_mirrors(std::shared_ptr<backend::Backend> device) {
  if (!device->free_device_bytes()) return device;
  return std::make_shared<MirroredBackend>(std::move(device));
}

}  // namespace optbench::subject
