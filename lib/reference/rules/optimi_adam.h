#pragma once

#include "lib/reference/formula.h"

namespace optbench::reference {

// Adam as the package optimi keeps it: its moments are already divided by their bias corrections,
// which is an average whose beta rises from 0.
template <class Math>
class OptimiAdamFormula {
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;

 public:
  OptimiAdamFormula(const Math& /*math*/, const Hyperparameters& h, int64_t t)
      : h_(h), beta1_(debiased(h.beta1, t)), beta2_(debiased(h.beta2, t)) {}

  Value operator()(Math& math, const Value& g) const {
    const Value m = math.average(0, beta1_, g);
    const Value v = math.average(1, beta2_, math.product(g, g));
    return math.quotient(Math::setting(h_.lr), m, math.root_plus_eps(v, 1, h_.eps));
  }

 private:
  static double debiased(double beta, int64_t t) {
    const double power = integer_power(beta, t);
    return (beta - power) / (1 - power);
  }

  Hyperparameters h_;
  double beta1_;
  double beta2_;
};

template <class Real>
struct Rule<Algorithm::optimi_adam, Real> : RuleFrom<OptimiAdamFormula> {};

}  // namespace optbench::reference
