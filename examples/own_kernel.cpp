// Tests a kernel of your own. Linked with optbench::cli, this file is all of optbench, with one
// more subject:
//
//   optbench_example_own_kernel run groups scaling checkpoint --subject mine --params-dtype fp32
#include <cmath>

#include "lib/subject/host_subject.h"

namespace {

using namespace optbench;

// A CUDA kernel's launcher would copy these arrays to the device and back.
void my_adamw(const Hyperparameters& h, int64_t t, float scale, std::span<const float> grad,
              float* p, float* m, float* v) {
  const auto step_size = static_cast<float>(h.lr / (1 - std::pow(h.beta1, t)));
  const auto root = static_cast<float>(std::sqrt(1 - std::pow(h.beta2, t)));
  const auto kept = static_cast<float>(1 - h.lr * h.weight_decay);
  for (size_t i = 0; i < grad.size(); ++i) {
    const float g = grad[i] * scale;
    m[i] += static_cast<float>(1 - h.beta1) * (g - m[i]);
    v[i] += static_cast<float>(1 - h.beta2) * (g * g - v[i]);
    p[i] = p[i] * kept - step_size * m[i] / (std::sqrt(v[i]) / root + static_cast<float>(h.eps));
  }
}

class MyAdamW final : public subject::HostSubject {
 public:
  explicit MyAdamW(const subject::SubjectRequest& request) : HostSubject(request) {
    for (const ParamGroup& group : request.recipe.groups) {
      const Hyperparameters& h = group.values;
      if (h.algorithm != Algorithm::adam || !h.decoupled_weight_decay || h.amsgrad || h.maximize ||
          !h.bias_correction)
        throw subject::Unsupported("it is plain AdamW");
    }
    for (const subject::TensorRecord& tensor : request.tensors) {
      if (tensor.storage.has(Slot::master) || !tensor.storage.lossless_state())
        throw subject::Unsupported("it is all fp32");
    }
  }

  subject::SubjectDescription describe() const override {
    return {"mine", "cpu", "host", "scalar"};
  }

  // A real one would go through its own checkpoint code.
  std::unique_ptr<Subject> resumed_copy() const override {
    return std::make_unique<MyAdamW>(*this);
  }

 private:
  subject::StepReport update(const subject::StepSettings& settings) override {
    double sum = 0;
    for (const Tensor& tensor : tensors_) {
      for (const double g : tensor.grad) sum += tensor.has_grad ? g * g : 0;
    }
    const auto norm = static_cast<float>(std::sqrt(sum) / settings.loss_scale);
    if (!std::isfinite(norm)) return {true, norm};
    const double clip =
        settings.max_norm > 0 ? std::min(1.0, settings.max_norm / (norm + 1e-6)) : 1;
    for (Tensor& tensor : tensors_) {
      if (!tensor.has_grad) continue;
      my_adamw(settings.groups[tensor.record->group], ++tensor.updates,
               static_cast<float>(clip / settings.loss_scale), tensor.grad,
               tensor.state[Slot::param].data(), tensor.state[Slot::exp_avg].data(),
               tensor.state[Slot::exp_avg_sq].data());
    }
    return {false, norm};
  }
};

const bool kRegistered = subject::register_subject(
    "mine",
    [](const subject::SubjectRequest& request) { return std::make_unique<MyAdamW>(request); });

}  // namespace
