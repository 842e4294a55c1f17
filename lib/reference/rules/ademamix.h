#pragma once

#include <algorithm>

#include "lib/reference/formula.h"

namespace optbench::reference {

// AdEMAMix (Pagliardini et al. 2024, "The AdEMAMix Optimizer"): Adam, with alpha times a slow
// moment added to the first. The slow one has no bias correction.
template <class Math>
class AdemamixFormula {
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;

 public:
  AdemamixFormula(const Math& math, const Hyperparameters& h, int64_t t)
      : h_(h),
        beta3_(beta3_at(h, t)),
        of_fast_(1 / math.correction(1, t)),
        of_slow_(Math::setting(h["alpha"] * warmed_up(h["t_alpha"], t))),
        c_(1 / Math::root(math.correction(2, t))) {}

  Value operator()(Math& math, const Value& g) const {
    const Value m = math.average(0, h_.beta1, g);
    const Value v = math.average(1, h_.beta2, math.product(g, g));
    const Value slow = math.average(2, beta3_, g);
    const Value mix = math.sum(math.times(of_fast_, m), math.times(of_slow_, slow));
    return math.quotient(Math::setting(h_.lr), mix, math.root_plus_eps(v, c_, h_.eps));
  }

 private:
  // The share of a warm-up of that length that has passed.
  static double warmed_up(double length, int64_t t) {
    return length > 0 ? std::min(static_cast<double>(t) / length, 1.0) : 1;
  }

  // In a warm-up, the half-life rises linearly from beta1's.
  static double beta3_at(const Hyperparameters& h, int64_t t) {
    const double share = warmed_up(h["t_beta3"], t);
    if (share == 1) return h["beta3"];
    return std::min(h["beta3"],
                    std::exp(1 / ((1 - share) / std::log(h.beta1) + share / std::log(h["beta3"]))));
  }

  Hyperparameters h_;
  double beta3_;
  Scalar of_fast_;
  Scalar of_slow_;
  Scalar c_;
};

template <class Real>
struct Rule<Algorithm::ademamix, Real> : RuleFrom<AdemamixFormula> {};

}  // namespace optbench::reference
