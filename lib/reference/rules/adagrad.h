#pragma once

#include "lib/reference/formula.h"

namespace optbench::reference {

// Adagrad (Duchi et al. 2011, "Adaptive Subgradient Methods"), with PyTorch's decay of the lr.
template <class Math>
class AdagradFormula {
  using Scalar = typename Math::Scalar;
  using Value = typename Math::Value;

 public:
  AdagradFormula(const Math& /*math*/, const Hyperparameters& h, int64_t t)
      : size_(Math::setting(h.lr) /
              (1 + static_cast<double>(t - 1) * Math::setting(h["lr_decay"]))),
        eps_(h.eps),
        initial_(t == 1 ? h["initial_accumulator_value"] : 0) {}

  Value operator()(Math& math, const Value& g) const {
    // A state may hold the initial value as it rounds in 16 bits, or not exist before this step.
    const bool holds_initial = std::fabs(Math::exact(math.old(0)) - initial_) <= initial_ / 256;
    const Value old = initial_ == 0 || holds_initial ? math.old(0) : math.plus(Value{}, initial_);
    const Value sum = math.keep(0, math.sum(old, math.product(g, g)));
    return math.quotient(size_, g, math.root_plus_eps(sum, 1, eps_));
  }

 private:
  Scalar size_;
  double eps_;
  double initial_;  // 0 after the first update
};

template <class Real>
struct Rule<Algorithm::adagrad, Real> : RuleFrom<AdagradFormula> {};

}  // namespace optbench::reference
