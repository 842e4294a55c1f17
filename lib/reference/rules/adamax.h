#pragma once

#include "lib/reference/formula.h"

namespace optbench::reference {

// Adamax (Kingma and Ba 2015, "Adam", section 7.1), with eps where PyTorch has it: in the maximum.
template <class Math>
class AdamaxFormula {
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;

 public:
  AdamaxFormula(const Math& math, const Hyperparameters& h, int64_t t)
      : h_(h), size_(Math::setting(h.lr) / math.correction(1, t)) {}

  Value operator()(Math& math, const Value& g) const {
    const Value m = math.average(0, h_.beta1, g);
    const Value decayed = math.times(Math::setting(h_.beta2), math.old(1));
    const Value n = math.keep(1, math.larger(decayed, math.plus(math.magnitude(g), h_.eps)));
    return math.quotient(size_, m, n);
  }

 private:
  Hyperparameters h_;
  Scalar size_;
};

template <class Real>
struct Rule<Algorithm::adamax, Real> : RuleFrom<AdamaxFormula> {};

}  // namespace optbench::reference
