#include "lib/verify/diagnosis/evidence.h"

#include "lib/verify/mismatches.h"

namespace optbench::verify {

void Evidence::begin_step() {
  if (steps_.empty() || !steps_.back().empty()) steps_.emplace_back();
}

void Evidence::add(const StepHeader& header, const StepSlice& slice, const PerSlot<float>& amax,
                   std::span<const uint8_t> wrong) {
  if (steps_.size() > kSteps) return;
  const std::lock_guard lock(mutex_);
  if (steps_.size() == 1 && !wrong.empty()) count(slice, wrong);
  std::map<size_t, Specimen>& kept = steps_.back();
  if (kept.size() == kSlices && slice.index > kept.rbegin()->first) return;
  Specimen& specimen = kept[slice.index];
  specimen.iteration = header.iteration;
  specimen.tensor = *slice.tensor;
  if (slice.tensor->extent) specimen.tensor.shape = slice.tensor->extent->shape();
  specimen.is_whole = std::cmp_equal(slice.range.length, element_count(specimen.tensor.shape));
  specimen.is_updated = is_updated(header, slice);
  specimen.skipped = header.skipped;
  if (specimen.is_updated) specimen.update = measured_update_of(header, slice);
  specimen.loss_scale = header.loss_scale;
  specimen.first_wrong =
      static_cast<size_t>(std::find(wrong.begin(), wrong.end(), 1) - wrong.begin());
  specimen.grad.assign(slice.grad.begin(), slice.grad.end());
  for (const Slot slot : kSlots) {
    specimen.before[slot].assign(slice.before[slot].begin(), slice.before[slot].end());
    specimen.after[slot].assign(slice.after[slot].begin(), slice.after[slot].end());
  }
  specimen.amax = amax;
  if (kept.size() > kSlices) kept.erase(std::prev(kept.end()));
}

void Evidence::count(const StepSlice& slice, std::span<const uint8_t> wrong) {
  const subject::TensorRecord& tensor = *slice.tensor;
  const auto is_still = [&](Slot slot, size_t i) {
    return !tensor.storage.has(slot) || same_bits(slice.before[slot][i], slice.after[slot][i]);
  };
  const auto is_untouched = [&](size_t i) {
    return std::all_of(kSlots.begin(), kSlots.end(), [&](Slot slot) { return is_still(slot, i); });
  };
  WrongElements& sums = tensors_[slice.range.tensor];
  sums.tensor = tensor.name;
  sums.length = element_count(tensor.extent ? tensor.extent->shape() : tensor.shape);
  size_t first = wrong.size() - 1;
  size_t last = 0;
  for (size_t i = 0; i < wrong.size(); ++i) {
    if (wrong[i] == 0) continue;
    ++sums.count;
    sums.untouched += is_untouched(i) ? 1 : 0;
    sums.still_weights += is_still(tensor.storage.weight(), i) ? 1 : 0;
    first = std::min(first, i);
    last = i;
  }
  while (first > 0 && is_untouched(first - 1)) --first;
  while (last + 1 < wrong.size() && is_untouched(last + 1)) ++last;
  sums.first =
      std::min(sums.first, tensor.logical(slice.range.begin + static_cast<int64_t>(first)));
  sums.last = std::max(sums.last, tensor.logical(slice.range.begin + static_cast<int64_t>(last)));
}

std::vector<const Specimen*> Evidence::specimens() const {
  std::vector<const Specimen*> all;
  for (const auto& step : steps_) {
    for (const auto& entry : step) all.push_back(&entry.second);
  }
  return all;
}

}  // namespace optbench::verify
