#include "lib/verify/checks/fp32_run.h"

#include <algorithm>
#include <cmath>

#include "lib/reference/norm.h"

namespace optbench::verify {

int Fp32Run::bytes_per_element(const Storage& storage) {
  const auto moments =
      std::ranges::count_if(kMoments, [&](Slot slot) { return storage.has(slot); });
  return 4 * static_cast<int>(1 + moments);
}

Fp32Run::Fp32Run(const RunLayout& layout) : steps_(layout.tensors.size()) {
  arrays_[Slot::master] = FloatArray(layout.elements);
  for (const Slot slot : kMoments) {
    if (layout.any_storage([&](const Storage& storage) { return storage.has(slot); }))
      arrays_[slot] = FloatArray(layout.elements);
  }
}

void Fp32Run::begin_step(const StepHeader& header) {
  const float norm = header.norms.value().unnarrowed;
  // A dynamic scale is meant to overflow now and then; any other overflow is precision lost.
  skipped_ = !std::isfinite(norm) || (header.dynamic_scale && header.skipped);
  grad_scale_ = reference::gradient_scale(norm, header.max_norm, 1);
  for (size_t tensor = 0; tensor < steps_.size(); ++tensor)
    steps_[tensor] += !skipped_ && header.steps[tensor] > 0 ? 1 : 0;
}

void Fp32Run::observe(const StepHeader& header, const StepSlice& slice) {
  const std::span<float> weights = state(slice, Slot::master);
  std::copy(slice.initial_weights.begin(), slice.initial_weights.end(), weights.begin());
  if (skipped_ || slice.grad.empty()) return;
  PerSlot<std::span<float>> moments;
  for (const Slot slot : kMoments) {
    if (slice.tensor->storage.has(slot)) moments[slot] = state(slice, slot);
  }
  const reference::Update update =
      header.update_at(*slice.tensor, steps_[slice.range.tensor], grad_scale_);
  reference::apply(update, slice.unnarrowed_grad, weights, moments);
}

std::span<float> Fp32Run::state(const StepSlice& slice, Slot slot) const {
  return arrays_[slot == Slot::param ? Slot::master : slot].span(slice.flat_begin(),
                                                                 slice.range.length);
}

}  // namespace optbench::verify
