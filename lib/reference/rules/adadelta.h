#pragma once

#include "lib/reference/formula.h"

namespace optbench::reference {

// Adadelta (Zeiler 2012, "ADADELTA: An Adaptive Learning Rate Method"), times an lr.
template <class Math>
class AdadeltaFormula {
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;

 public:
  AdadeltaFormula(const Math& /*math*/, const Hyperparameters& h, int64_t /*t*/)
      : h_(h), rho_(h["rho"]) {}

  Value operator()(Math& math, const Value& g) const {
    const Value v = math.average(0, rho_, math.product(g, g));
    const Value rate =
        math.quotient(1, math.root_with_eps(math.old(1), h_.eps), math.root_with_eps(v, h_.eps));
    const Value delta = math.product(rate, g);
    math.average(1, rho_, math.product(delta, delta));
    return math.times(Math::setting(h_.lr), delta);
  }

 private:
  Hyperparameters h_;
  double rho_;
};

template <class Real>
struct Rule<Algorithm::adadelta, Real> : RuleFrom<AdadeltaFormula> {};

}  // namespace optbench::reference
