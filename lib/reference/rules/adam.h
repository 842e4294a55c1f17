#pragma once

#include "lib/reference/update_rules.h"

namespace optbench::reference {

template <class Real>
struct Rule<Algorithm::adam, Real> {
  struct Result {
    Real g;                   // scaled, and with coupled decay added
    PerMoment<Real> moments;  // m, v, and what the update divides by: amsgrad's maximum, or v again
    Real root;                // of the last of those
    Real d;
    Real ratio;  // m / d
    Real p;
  };

  explicit Rule(const Update& update) : Rule(update, update.values) {}

  Result operator()(Real grad, Real p, const PerMoment<Real>& old) const {
    const Real g = gradient(grad, p);
    const Real m = b1 * old[0] + w1 * g;
    const Real v = b2 * old[1] + w2 * (g * g);
    // A NaN on either side wins.
    const Real larger = old[2] >= v || std::isnan(old[2]) ? old[2] : v;
    const Real v_used = amsgrad > 0 ? larger : v;
    const Real root = std::sqrt(v_used);
    const Move move = moved(p, m, root);
    return {g, {m, v, v_used}, root, move.d, move.ratio, move.p};
  }

  // The end of the update, from the new first moment and the root of the second.
  struct Move {
    Real d;
    Real ratio;
    Real p;
  };
  Move moved(Real p, Real m, Real root) const {
    const Real d = root * c + eps;
    const Real ratio = m / d;
    return {d, ratio, p - (a * ratio + k * p)};
  }

  GradientRule<Real> gradient;
  Real amsgrad;
  Real k;
  Real b1;
  Real w1;
  Real b2;
  Real w2;
  Real c;
  Real eps;
  Real a;

 private:
  Rule(const Update& update, const Hyperparameters& h)
      : gradient(update, !h.decoupled_weight_decay),
        amsgrad(h.amsgrad),
        k(static_cast<Real>(h.decoupled_weight_decay ? h.lr * h.weight_decay : 0)),
        b1(static_cast<Real>(h.beta1)),
        w1(static_cast<Real>(1 - h.beta1)),
        b2(static_cast<Real>(h.beta2)),
        w2(static_cast<Real>(1 - h.beta2)),
        c(static_cast<Real>(h.bias_correction ? 1 / std::sqrt(1 - integer_power(h.beta2, update.t))
                                              : 1)),
        eps(static_cast<Real>(h.eps)),
        a(static_cast<Real>(h.bias_correction ? h.lr / (1 - integer_power(h.beta1, update.t))
                                              : h.lr)) {}
};

}  // namespace optbench::reference
