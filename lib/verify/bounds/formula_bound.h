// The step bound of any rule that is written as a formula (lib/reference/formula.h).
#pragma once

#include <functional>

#include "lib/reference/formula.h"
#include "lib/verify/bounds/rounded_math.h"

namespace optbench::verify {

// One rule's formula, for the two kinds of number that its bound needs.
struct FormulaMakers {
  template <class Math>
  using Made = std::function<typename Math::Value(Math&, const typename Math::Value&)>;
  template <class Math>
  using Maker = Made<Math> (*)(const Math&, const Hyperparameters&, int64_t);

  Maker<reference::ExactMath> exact;
  Maker<RoundedMath> rounded;
};

std::unique_ptr<StepBound> make_formula_bound(FormulaMakers makers, const reference::Update& update,
                                              const Roundoff& roundoff);

template <template <class> class Formula>
std::unique_ptr<StepBound> bound_from(const reference::Update& update, const Roundoff& roundoff) {
  const auto make = []<class Math>(const Math& math, const Hyperparameters& values,
                                   int64_t t) -> FormulaMakers::Made<Math> {
    return Formula<Math>(math, values, t);
  };
  return make_formula_bound({make, make}, update, roundoff);
}

}  // namespace optbench::verify
