// The plain FP32 optimizer on the unnarrowed gradients, kept in step with the subject.
#pragma once

#include "lib/core/host/host_memory.h"
#include "lib/verify/check.h"

namespace optbench::verify {

// It must come before the checks that read it among a run's observers.
class Fp32Run final : public subject::StepObserver {
 public:
  static int bytes_per_element(const Storage& storage);

  explicit Fp32Run(const RunLayout& layout);

  void begin_step(const StepHeader& header) override;
  void observe(const StepHeader& header, const StepSlice& slice) override;

  // After the current step, for a slice that it has observed. `param` and `master` are one weight.
  std::span<const float> state(const StepSlice& slice, Slot slot) const {
    return values(slice, slot);
  }

 private:
  std::span<float> values(const StepSlice& slice, Slot slot) const;

  PerSlot<FloatArray> arrays_;
  // Its own, since narrowing a gradient changes the norm and can make it overflow.
  std::vector<int64_t> steps_;
  bool skipped_ = false;
  float grad_scale_ = 1;
};

}  // namespace optbench::verify
