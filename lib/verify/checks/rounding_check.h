// `rounding`: the errors of unscaled stochastic rounding have no bias, and are independent between
// elements, tensors and steps.
#pragma once

#include "lib/verify/check.h"

namespace optbench::verify {

// Whether the slot is rounded stochastically to an unscaled narrow format, from a value that is
// known for each element.
inline bool is_noise_judged(const Storage& storage, Slot slot) {
  if (is_weight(slot) && storage.rule().reach == Reach::matrix) return false;
  return storage.has(slot) && storage.format(slot).rounding == Rounding::stochastic &&
         !storage.format(slot).scaled && !storage.format(slot).lossless();
}

inline bool has_judged_noise(const Storage& storage) {
  return std::ranges::any_of(kSlots, [&](Slot slot) { return is_noise_judged(storage, slot); });
}

}  // namespace optbench::verify
