// What storing a tile of values may add to their step bounds.
#pragma once

#include <span>

#include "lib/step/arithmetic.h"
#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {

// `stored` is the subject's own tile, and `tensor_amax` its largest magnitude where one scale
// covers the tensor. A wrong maximum would widen its neighbours' bounds, but fail its own.
void widen_for_storage(const SlotFormat& format, const subject::Arithmetic& arithmetic, Slot slot,
                       std::span<const float> stored, float tensor_amax, Estimates& estimates);

}  // namespace optbench::verify
