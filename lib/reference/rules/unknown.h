#pragma once

#include "lib/core/errors.h"
#include "lib/reference/update_rules.h"

namespace optbench::reference {

// What a trace calls every rule that optbench does not know.
template <class Real>
struct Rule<Algorithm::unknown, Real> {
  static void apply(const Update& /*update*/, std::span<const float> /*grad*/, float* /*p*/,
                    const PerMoment<float*>& /*moments*/) {
    throw InputError("an optimizer whose rule optbench does not know has no reference");
  }
};

}  // namespace optbench::reference
