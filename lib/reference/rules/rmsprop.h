#pragma once

#include "lib/reference/formula.h"

namespace optbench::reference {

// RMSprop, with the centring and the momentum of Graves 2013, "Generating Sequences With Recurrent
// Neural Networks". As in PyTorch, eps is outside the root and the lr outside the momentum.
template <class Math>
class RmspropFormula {
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;

 public:
  RmspropFormula(const Math& /*math*/, const Hyperparameters& h, int64_t /*t*/)
      : h_(h), alpha_(h["alpha"]), is_centered_(h["centered"] != 0) {}

  Value operator()(Math& math, const Value& g) const {
    const Value v = math.average(0, alpha_, math.product(g, g));
    const Value mean = math.average(1, alpha_, g);
    const Value d = math.root_plus_eps(
        is_centered_ ? math.difference(v, math.product(mean, mean)) : v, 1, h_.eps);
    if (h_.momentum == 0) return math.quotient(Math::setting(h_.lr), g, d);
    const Value decayed = math.times(Math::setting(h_.momentum), math.old(2));
    return math.times(Math::setting(h_.lr),
                      math.keep(2, math.sum(decayed, math.quotient(1, g, d))));
  }

 private:
  Hyperparameters h_;
  double alpha_;
  bool is_centered_;
};

template <class Real>
struct Rule<Algorithm::rmsprop, Real> : RuleFrom<RmspropFormula> {};

}  // namespace optbench::reference
