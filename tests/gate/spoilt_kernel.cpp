// Preloaded into optbench, it makes the CPU kernel deliberately worse, as a bad commit would.
// OPTBENCH_SLOWDOWN=0.15 makes each step that much longer, and OPTBENCH_WRONG=1 drops weight decay.
#include <dlfcn.h>

#include <chrono>
#include <cstdlib>

#include "lib/backend/cpu_backend.h"
#include "lib/subject/forwarding_backend.h"

namespace optbench::backend {
namespace {

double number_from(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? 0 : std::strtod(text, nullptr);
}

class SpoiltPlan final : public StepPlan {
 public:
  explicit SpoiltPlan(std::unique_ptr<StepPlan> inner) : inner_(std::move(inner)) {}

  void launch(std::span<const kernels::TensorInput> inputs,
              std::span<const kernels::Coefficients> rules,
              const kernels::NormRequest& norm) override {
    std::vector<kernels::Coefficients> changed(rules.begin(), rules.end());
    for (kernels::Coefficients& rule : changed) rule.decay = is_wrong_ ? 0 : rule.decay;
    const auto start = std::chrono::steady_clock::now();
    inner_->launch(inputs, changed, norm);
    const auto end = start + (std::chrono::steady_clock::now() - start) * (1 + slowdown_);
    while (std::chrono::steady_clock::now() < end) {
    }
  }

  void update_one(size_t tensor, const void* grad, const kernels::Coefficients& rule,
                  float grad_scale) override {
    inner_->update_one(tensor, grad, rule, grad_scale);
  }

  kernels::StepOutcome wait() override { return inner_->wait(); }

  kernels::PartialNorm sum_squares(std::span<const kernels::TensorInput> inputs) override {
    return inner_->sum_squares(inputs);
  }

  kernels::ExactSum sum_squares_exactly(std::span<const kernels::TensorInput> inputs) override {
    return inner_->sum_squares_exactly(inputs);
  }

 private:
  std::unique_ptr<StepPlan> inner_;
  double slowdown_ = number_from("OPTBENCH_SLOWDOWN");
  bool is_wrong_ = number_from("OPTBENCH_WRONG") != 0;
};

class SpoiltBackend final : public subject::ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  std::unique_ptr<StepPlan> plan(std::vector<kernels::TensorWork> tensors,
                                 std::vector<kernels::CastWork> casts) override {
    return std::make_unique<SpoiltPlan>(
        ForwardingBackend::plan(std::move(tensors), std::move(casts)));
  }
};

}  // namespace

std::shared_ptr<Backend> make_cpu_backend(const CpuOptions& options) {
  void* const honest =
      dlsym(RTLD_NEXT, "_ZN8optbench7backend16make_cpu_backendERKNS0_10CpuOptionsE");
  return std::make_shared<SpoiltBackend>(
      reinterpret_cast<decltype(&make_cpu_backend)>(honest)(options));
}

}  // namespace optbench::backend
