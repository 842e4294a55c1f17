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

Fp32Run::Fp32Run(const RunLayout& layout)
    : is_streamed_(layout.is_streamed()), plan_{std::vector<int64_t>(layout.tensors.size())} {
  arrays_[Slot::master] = subject::SliceValues(layout);
  for (const Slot slot : kMoments) {
    if (layout.any_storage([&](const Storage& storage) { return storage.has(slot); }))
      arrays_[slot] = subject::SliceValues(layout);
  }
}

void Fp32Run::begin_step(const StepHeader& header) {
  const float norm = header.norms.value().unnarrowed;
  // A dynamic scale is meant to overflow now and then; any other overflow is precision lost.
  plan_.skipped = !std::isfinite(norm) || (header.dynamic_scale && header.skipped);
  plan_.grad_scale = reference::gradient_scale(norm, header.max_norm, 1);
  for (size_t tensor = 0; tensor < plan_.steps.size(); ++tensor)
    plan_.steps[tensor] += !plan_.skipped && header.steps[tensor] > 0 ? 1 : 0;
  if (is_streamed_) all_plans_.push_back(plan_);
}

void Fp32Run::observe(const StepHeader& header, const StepSlice& slice) {
  const std::span<float> weights = state(slice, Slot::master);
  PerSlot<std::span<float>> moments;
  for (const Slot slot : kMoments) {
    if (slice.tensor->storage.has(slot)) moments[slot] = state(slice, slot);
  }
  std::ranges::copy(slice.initial_weights, weights.begin());
  if (is_streamed_ && header.iteration == 1) {
    for (const Slot slot : kMoments) std::ranges::fill(moments[slot], 0.0F);
  }
  const Plan& plan =
      is_streamed_ ? all_plans_.at(static_cast<size_t>(header.iteration - 1)) : plan_;
  if (plan.skipped || slice.grad.empty()) return;
  const reference::Update update =
      header.update_at(*slice.tensor, plan.steps[slice.range.tensor], plan.grad_scale);
  reference::apply(update, slice.unnarrowed_grad, weights, moments);
}

std::span<float> Fp32Run::state(const StepSlice& slice, Slot slot) const {
  return arrays_[slot == Slot::param ? Slot::master : slot].of(slice);
}

}  // namespace optbench::verify
