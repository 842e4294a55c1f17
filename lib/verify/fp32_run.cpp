#include "lib/verify/fp32_run.h"

#include <algorithm>
#include <cmath>

#include "lib/reference/norm.h"

namespace optbench::verify {

Fp32Run::Fp32Run(const RunLayout& layout)
    : weights_(layout.elements), exp_avg_(layout.elements), exp_avg_sq_(layout.elements) {}

void Fp32Run::begin_step(const StepHeader& header) {
  const float norm = header.norms.value().unnarrowed;
  skipped_ = !std::isfinite(norm);
  grad_scale_ = reference::gradient_scale(norm, header.max_norm, 1);
  if (!skipped_) ++step_;
}

void Fp32Run::observe(const StepHeader& header, const StepSlice& slice) {
  const std::span<float> weights = values(slice, Slot::master);
  std::copy(slice.initial_weights.begin(), slice.initial_weights.end(), weights.begin());
  if (skipped_) return;
  apply(reference::Adam<float>(header.groups[slice.tensor->group], step_, grad_scale_),
        slice.unnarrowed_grad, weights, values(slice, Slot::exp_avg),
        values(slice, Slot::exp_avg_sq));
}

std::span<float> Fp32Run::values(const StepSlice& slice, Slot slot) const {
  const FloatArray* array = &weights_;
  if (slot == Slot::exp_avg) array = &exp_avg_;
  if (slot == Slot::exp_avg_sq) array = &exp_avg_sq_;
  return array->span(slice.flat_begin(), slice.range.length);
}

}  // namespace optbench::verify
