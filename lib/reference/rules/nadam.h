#pragma once

#include "lib/reference/formula.h"

namespace optbench::reference {

// NAdam (Dozat 2016, "Incorporating Nesterov Momentum into Adam"), as PyTorch has it. The momentum
// of step t is mu_t = beta1 (1 - 0.96^(t momentum_decay) / 2).
template <class Math>
class NadamFormula {
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;

 public:
  NadamFormula(const Math& math, const Hyperparameters& h, int64_t t)
      : h_(h), c_(1 / Math::root(math.correction(2, t))) {
    const double rate = std::pow(0.96, h["momentum_decay"]);
    const auto mu = [&](int64_t step) {
      // The exponent, the power, a difference and a product are rounded.
      return Math::after_roundings(h.beta1 * (1 - integer_power(rate, step) / 2), 12);
    };
    const double recorded = h["mu_product"];
    Scalar product = Math::setting(recorded > 0 ? recorded : 1);
    // Below 2^-60, the product no longer shows in 1 - product.
    for (int64_t step = recorded > 0 ? t : 1; step <= t && Math::exact(product) > 0x1p-60; ++step)
      product = product * mu(step);
    of_gradient_ = Math::setting(h.lr) * (1 - mu(t)) / (1 - product);
    of_moment_ = Math::setting(h.lr) * mu(t + 1) / (1 - product * mu(t + 1));
  }

  Value operator()(Math& math, const Value& g) const {
    const Value m = math.average(0, h_.beta1, g);
    const Value v = math.average(1, h_.beta2, math.product(g, g));
    const Value d = math.root_plus_eps(v, c_, h_.eps);
    return math.in_turn(math.quotient(of_gradient_, g, d), math.quotient(of_moment_, m, d));
  }

 private:
  Hyperparameters h_;
  Scalar c_;
  Scalar of_gradient_ = 0;
  Scalar of_moment_ = 0;
};

template <class Real>
struct Rule<Algorithm::nadam, Real> : RuleFrom<NadamFormula> {};

}  // namespace optbench::reference
