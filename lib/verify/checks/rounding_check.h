// `rounding`: the errors of unscaled stochastic rounding have no bias, and are independent between
// elements, tensors and steps.
#pragma once

#include "lib/verify/check.h"

namespace optbench::verify {

inline bool has_judged_noise(const Storage& storage, Slot slot) {
  return storage.has(slot) && storage.format(slot).rounding == Rounding::stochastic &&
         !storage.format(slot).scaled && !storage.format(slot).lossless();
}

inline bool has_judged_noise(const Storage& storage) {
  return std::any_of(kSlots.begin(), kSlots.end(),
                     [&](Slot slot) { return has_judged_noise(storage, slot); });
}

}  // namespace optbench::verify
