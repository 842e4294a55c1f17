// The plain FP32 optimizer on the unnarrowed gradients, kept in step with the subject.
#pragma once

#include "lib/step/slice_values.h"
#include "lib/verify/check.h"

namespace optbench::verify {

// Whether nothing is lost against an FP32 run: fp32 gradients and lossless state.
inline bool should_equal_fp32(const Storage& storage) {
  return storage.grad == DType::fp32 && storage.lossless_state();
}

// An Fp32Run must come before the checks that read it among a run's observers.
class Fp32Run final : public subject::StepObserver {
 public:
  static int bytes_per_element(const Storage& storage);

  explicit Fp32Run(const RunLayout& layout);

  void begin_step(const StepHeader& header) override;
  void recall(const StepHeader& earlier, const StepSlice& slice) override {
    observe(earlier, slice);
  }
  void observe(const StepHeader& header, const StepSlice& slice) override;

  // An observed slice's values after the current step. `param` and `master` are the same weight.
  std::span<float> state(const StepSlice& slice, Slot slot) const;

 private:
  // The run counts, skips and clips for itself, since narrowing a gradient changes its norm.
  struct Plan {
    std::vector<int64_t> steps;
    bool skipped = false;
    float grad_scale = 1;
  };

  PerSlot<subject::SliceValues> arrays_;
  bool is_streamed_;
  Plan plan_;
  std::vector<Plan> all_plans_;  // by iteration, in a streamed run
};

}  // namespace optbench::verify
