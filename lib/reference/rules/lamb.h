#pragma once

#include <algorithm>

#include "lib/reference/update_rules.h"

namespace optbench::reference {

// In every form, p becomes p - a (d + inner_decay p) - k p, where a has the trust ratio.
template <class Real>
struct Rule<Algorithm::lamb, Real> {
  struct Direction {
    Real g;  // with LAMB's own clipping
    Real m;
    Real v;
    Real d;
    Real size;  // what |d| would be if the terms of m did not cancel
  };

  explicit Rule(const Update& update) : Rule(update, update.values) {}
  // The bias corrections take their betas from `corrected`.
  Rule(const Update& update, const Hyperparameters& corrected) : gradient(update, false) {
    const Hyperparameters& h = update.values;
    const std::string& form = h.choice("form");
    const auto correction = [&](double beta) {
      return h.bias_correction ? 1 - integer_power(beta, update.t) : 1;
    };
    const double first = correction(corrected.beta1);
    const double second = std::sqrt(correction(corrected.beta2));
    const double limit = h["max_grad_norm"];
    decays_apart = form == "bitsandbytes";
    adapts = h["always_adapt"] != 0 || h.weight_decay != 0;
    clip = limit > 0 ? static_cast<Real>(1 / std::max(update.gradient_norm / limit, 1.0)) : 1;
    b1 = static_cast<Real>(h.beta1);
    w1 = static_cast<Real>(h["grad_averaging"] != 0 ? 1 - h.beta1 : 1);
    b2 = static_cast<Real>(h.beta2);
    w2 = static_cast<Real>(1 - h.beta2);
    c1 = static_cast<Real>(form == "apex" ? 1 / first : 1);
    c2 = static_cast<Real>(form == "apex" ? 1 / second : 1);
    eps = static_cast<Real>(decays_apart ? h.eps * second : h.eps);
    lr = static_cast<Real>(form == "apex" ? h.lr : h.lr * second / first);
    inner_decay = static_cast<Real>(decays_apart ? 0 : h.weight_decay);
    k = static_cast<Real>(decays_apart ? h.lr * h.weight_decay : 0);
    min_ratio = h["min_ratio"];
    max_ratio = h["max_ratio"];
    max_weight_norm = h["max_weight_norm"];
  }

  // `scaled` has the step's factor, and not yet LAMB's own.
  Direction direction(Real scaled, const PerMoment<Real>& old) const {
    const Real g = scaled * clip;
    const Real m = b1 * old[0] + w1 * g;
    const Real v = b2 * old[1] + w2 * (g * g);
    const Real factor = c1 / (std::sqrt(v) * c2 + eps);
    return {g, m, v, m * factor, (std::fabs(old[0]) + w1 * std::fabs(g)) * factor};
  }

  // Of d + inner_decay p.
  double rms_of_update(const TensorMeans& means) const {
    const double wd = inner_decay;
    return std::sqrt(
        std::max(means.directions + wd * (2 * means.products + wd * means.weights), 0.0));
  }

  // It takes the RMS of the weight and of the update, and rises with the first and falls with the
  // second. A zero weight has a ratio of 1, but in bitsandbytes of 0.
  double trust_ratio(double weight, double update, int64_t elements) const {
    if (!adapts || (!decays_apart && weight == 0) || update == 0) return 1;
    if (max_weight_norm > 0)
      weight = std::min(weight, max_weight_norm / std::sqrt(static_cast<double>(elements)));
    const double ratio = std::max(weight / update, min_ratio);
    return max_ratio > 0 ? std::min(ratio, max_ratio) : ratio;
  }

  Real step_size(const TensorMeans& means) const {
    return lr * static_cast<Real>(
                    trust_ratio(std::sqrt(means.weights), rms_of_update(means), means.elements));
  }

  Real moved(Real p, Real d, Real a) const { return p - (a * (d + inner_decay * p) + k * p); }

  // Of a whole tensor.
  static TensorMeans measure(const Update& update, std::span<const float> grad, const float* p,
                             const PerMoment<const float*>& moments) {
    const Rule rule(update);
    TensorMeans means;
    means.elements = std::ssize(grad);
    means.clip = rule.clip;
    for (size_t i = 0; i < grad.size(); ++i) {
      const Direction next =
          rule.direction(rule.gradient(grad[i], 0), element_of<Real>(moments, i));
      const double d = next.d;
      means.weights += double{p[i]} * p[i];
      means.directions += d * d;
      means.products += d * p[i];
      means.magnitudes += static_cast<double>(next.size) * next.size;
      means.squares += static_cast<double>(next.g) * next.g + next.v * rule.c2 * rule.c2;
    }
    for (double* sum :
         {&means.weights, &means.directions, &means.products, &means.magnitudes, &means.squares})
      *sum /= static_cast<double>(grad.size());
    return means;
  }

  static void apply(const Update& update, std::span<const float> grad, float* p,
                    const PerMoment<float*>& moments) {
    const PerMoment<const float*> before = read_only(moments);
    const Rule rule(update);
    const Real a = rule.step_size(measure(update, grad, p, before));
    for (size_t i = 0; i < grad.size(); ++i) {
      const Direction next = rule.direction(rule.gradient(grad[i], 0), element_of<Real>(before, i));
      moments[0][i] = next.m;
      moments[1][i] = next.v;
      p[i] = rule.moved(p[i], next.d, a);
    }
  }

  GradientRule<Real> gradient;
  bool decays_apart = false;
  bool adapts = false;
  Real clip = 1;
  Real b1 = 0;
  Real w1 = 0;
  Real b2 = 0;
  Real w2 = 0;
  Real c1 = 1;
  Real c2 = 1;
  Real eps = 0;
  Real lr = 0;
  Real inner_decay = 0;
  Real k = 0;
  double min_ratio = 0;
  double max_ratio = 0;
  double max_weight_norm = 0;
};

}  // namespace optbench::reference
