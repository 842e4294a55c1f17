#pragma once

#include <algorithm>
#include <mutex>
#include <vector>

#include "lib/reference/rounding.h"
#include "lib/step/step.h"

namespace optbench::subject {

// The largest finite magnitude in each slot that has one scale for its tensor. A survey raises
// them, and the sweep after it reads them.
class TensorMaxima {
 public:
  explicit TensorMaxima(const RunLayout& layout)
      : layout_(layout), maxima_(layout.tensors.size()) {}

  bool needed() const {
    return layout_.any_storage([](const Storage& storage) { return storage.has_tensor_scale(); });
  }
  void reset() { maxima_.assign(layout_.tensors.size(), {}); }
  const PerSlot<float>& of(const StepSlice& slice) const { return maxima_[slice.range.tensor]; }

  void raise(const StepSlice& slice, const StateView& values) {
    const Storage& storage = slice.tensor->storage;
    for (const Slot slot : kSlots) {
      if (!storage.has(slot) || !storage.format(slot).scaled_per_tensor()) continue;
      const float amax = reference::largest_finite_magnitude(values[slot]);
      const std::lock_guard lock(mutex_);
      float& known = maxima_[slice.range.tensor][slot];
      known = std::max(known, amax);
    }
  }

 private:
  const RunLayout& layout_;
  std::mutex mutex_;
  std::vector<PerSlot<float>> maxima_;
};

}  // namespace optbench::subject
