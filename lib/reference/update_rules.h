// Adam and SGD as docs/formats.md writes them: in fp32, which fixes the bits, and in double, which
// stands for the true value. Every constant is computed in double, and rounded once.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "lib/core/hyperparameters.h"
#include "lib/core/precision.h"

namespace optbench::reference {

// By square-and-multiply, from the lowest bit of the exponent.
double integer_power(double base, int64_t exponent);

// What one tensor's update needs to know.
struct Update {
  Hyperparameters values;
  int64_t t = 1;
  float gradient_scale = 1;
  bool eps_is_corrected = false;  // so it shares the error of the second moment's correction
};

// Conditions are Reals, 0 or 1: a bool would keep GCC from vectorising a loop over a rule.
template <class Real>
struct GradientRule {
  explicit GradientRule(const Update& update)
      : s(update.values.maximize ? -update.gradient_scale : update.gradient_scale),
        wd(static_cast<Real>(update.values.weight_decay)),
        coupled(update.values.algorithm == Algorithm::sgd ? update.values.weight_decay != 0
                                                          : !update.values.decoupled_weight_decay) {
  }

  Real operator()(Real grad, Real p) const {
    const Real scaled = grad * s;
    const Real decayed = scaled + wd * p;
    return coupled > 0 ? decayed : scaled;
  }

  Real s;
  Real wd;
  Real coupled;
};

template <class Real>
struct Adam {
  struct Result {
    Real g;  // scaled, and with coupled decay added
    Real m;
    Real v;
    Real v_used;  // amsgrad's maximum, or v
    Real root;    // of v_used
    Real d;
    Real ratio;  // m / d
    Real p;
  };

  explicit Adam(const Update& update) : Adam(update, update.values) {}

  Result operator()(Real grad, Real p, Real m, Real v, Real v_max) const {
    Result next{};
    next.g = gradient(grad, p);
    next.m = b1 * m + w1 * next.g;
    next.v = b2 * v + w2 * (next.g * next.g);
    // A NaN on either side wins.
    const Real larger = v_max >= next.v || std::isnan(v_max) ? v_max : next.v;
    next.v_used = amsgrad > 0 ? larger : next.v;
    next.root = std::sqrt(next.v_used);
    next.d = next.root * c + eps;
    next.ratio = next.m / next.d;
    next.p = p - (a * next.ratio + k * p);
    return next;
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
  Adam(const Update& update, const Hyperparameters& h)
      : gradient(update),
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

template <class Real>
struct Sgd {
  struct Result {
    Real g;
    Real buffer;
    Real direction;
    Real p;
  };

  explicit Sgd(const Update& update)
      : gradient(update),
        remembers(update.t > 1 && update.values.momentum != 0),
        nesterov(update.values.nesterov),
        mu(static_cast<Real>(update.values.momentum)),
        w(static_cast<Real>(1 - update.values.dampening)),
        lr(static_cast<Real>(update.values.lr)) {}

  Result operator()(Real grad, Real p, Real buffer) const {
    Result next{};
    next.g = gradient(grad, p);
    const Real averaged = mu * buffer + w * next.g;
    next.buffer = remembers > 0 ? averaged : next.g;
    const Real ahead = next.g + mu * next.buffer;
    next.direction = nesterov > 0 ? ahead : next.buffer;
    next.p = p - lr * next.direction;
    return next;
  }

  GradientRule<Real> gradient;
  Real remembers;
  Real nesterov;
  Real mu;
  Real w;
  Real lr;
};

// In place, in fp32, with no rounding to a storage format. Moments that the rule lacks are empty.
void apply(const Update& update, std::span<const float> grad, std::span<float> weights,
           const PerSlot<std::span<float>>& moments);

}  // namespace optbench::reference
