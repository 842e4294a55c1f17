#pragma once

#include "lib/reference/formula.h"

namespace optbench::reference {

// RAdam (Liu et al. 2020, "On the Variance of the Adaptive Learning Rate and Beyond"), as PyTorch
// has it: momentum alone while rho_t <= 5, and then Adam's update times a rectifier. Eps is added
// before the second moment's correction.
template <class Math>
class RadamFormula {
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;

 public:
  RadamFormula(const Math& math, const Hyperparameters& h, int64_t t)
      : h_(h), plain_size_(Math::setting(h.lr) / math.correction(1, t)) {
    const Scalar correction = math.correction(2, t);
    const Scalar limit = 2 / (1 - Math::setting(h.beta2)) - 1;
    rho_ = limit - 2 * static_cast<double>(t) * (1 - correction) / correction;
    rectified_size_ = plain_size_ * Math::root(correction * spread(rho_) / spread(limit));
  }

  Value operator()(Math& math, const Value& g) const {
    const Value m = math.average(0, h_.beta1, g);
    const Value v = math.average(1, h_.beta2, math.product(g, g));
    const Value rectified = math.quotient(rectified_size_, m, math.root_plus_eps(v, 1, h_.eps));
    return math.either(rho_ - 5, rectified, math.times(plain_size_, m));
  }

 private:
  // (rho - 4) (rho - 2) / rho, or 0 for a rho below 4, where nothing is rectified.
  static Scalar spread(const Scalar& rho) {
    const Scalar large = Math::at_least(rho, 4);
    return (large - 4) * (1 - 2 / large);
  }

  Hyperparameters h_;
  Scalar plain_size_;
  Scalar rho_ = 0;
  Scalar rectified_size_ = 0;
};

template <class Real>
struct Rule<Algorithm::radam, Real> : RuleFrom<RadamFormula> {};

}  // namespace optbench::reference
