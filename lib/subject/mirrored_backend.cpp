#include "lib/subject/mirrored_backend.h"

#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "lib/subject/forwarding_backend.h"

namespace optbench::subject {
namespace {

class MirroredBackend final : public ForwardingBackend,
                              public std::enable_shared_from_this<MirroredBackend> {
 public:
  using ForwardingBackend::ForwardingBackend;

  Memory allocate(size_t bytes) override {
    Memory memory = ForwardingBackend::allocate(bytes);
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
      ForwardingBackend::upload(host, bytes, device);
    }
  }

  void download(const void* device, size_t bytes, void* host) override {
    if (const std::byte* mirror = mirror_of(device, bytes, State::equal)) {
      std::memcpy(host, mirror, bytes);
    } else {
      ForwardingBackend::download(device, bytes, host);
    }
  }

  std::unique_ptr<backend::StepPlan> plan(std::vector<kernels::TensorWork> tensors,
                                          std::vector<kernels::CastWork> casts) override {
    return std::make_unique<Plan>(*this,
                                  ForwardingBackend::plan(std::move(tensors), std::move(casts)));
  }

 private:
  // Whether the host's copy is older than the device's, the same, or newer.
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

  // Returns the range's up-to-date mirror, raising its state to `becomes`; null if it has none.
  std::byte* mirror_of(const void* device, size_t bytes, State becomes) {
    const std::lock_guard lock(mutex_);
    const auto* first = static_cast<const std::byte*>(device);
    auto entry = mirrors_.upper_bound(first);
    if (bytes == 0 || entry == mirrors_.begin()) return nullptr;
    auto& [base, mirror] = *--entry;
    if (first + bytes > base + mirror.host.size()) return nullptr;
    if (mirror.state == State::behind)
      ForwardingBackend::download(base, mirror.host.size(), mirror.host.data());
    mirror.state = std::max(mirror.state, becomes);
    return mirror.host.data() + (first - base);
  }

  void before_work() override {
    const std::lock_guard lock(mutex_);
    for (auto& [base, mirror] : mirrors_) {
      if (mirror.state == State::ahead)
        ForwardingBackend::upload(mirror.host.data(), mirror.host.size(), base);
      mirror.state = State::behind;
    }
  }

  void forget(std::byte* base) {
    const std::lock_guard lock(mutex_);
    mirrored_bytes_ -= mirrors_.extract(base).mapped().host.size();
  }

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
