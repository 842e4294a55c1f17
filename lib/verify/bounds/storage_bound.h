// What storing a tile of values may add to their step bounds.
#pragma once

#include <span>

#include "lib/step/arithmetic.h"
#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {

// Adds the format's rounding error to each bound. `stored` is the tile as the subject stored it,
// and `tensor_amax` the tensor's largest magnitude, if one scale covers it. If the subject's
// largest value is wrong, it widens its neighbours' bounds, but fails its own.
void widen_for_storage(const SlotFormat& format, const subject::Arithmetic& arithmetic, Slot slot,
                       std::span<const float> stored, float tensor_amax, Estimates& estimates);

// How far storing `value` again may move it, to nearest, under a scale that no maximum above `amax`
// chose.
double rescaling_bound(const SlotFormat& format, float value, float amax);

}  // namespace optbench::verify
