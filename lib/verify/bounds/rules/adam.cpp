// Adam's step bound, in the names that step_bound.cpp defines. The step is
//   d = c sqrt(v') + eps          c = 1 / sqrt(1 - beta2^t)
//   p' = p - a m' / d - k p       a = lr / (1 - beta1^t), and k = lr wd under a decoupled decay
// m' and v' are averages of g and g^2. B1 and B2 are the relative errors of 1 - beta1^t and
// 1 - beta2^t, from correction_error.
//
// e(sqrt(v')) = sqrt(v') - sqrt(v' - e(v')), because a root moves further down than up.
//
// e(d) = c e(sqrt(v')) + c sqrt(v') (5u + 2F + B2 / 2) + u (3 eps + d).
// The five roundings are the correction's constant, its root and its reciprocal, the root of v',
// and the product.
//
// e(a m' / d) = a (e(m') + |m' / d| e(d)) / (d - e(d)), plus 7u + 2F + B1 of the update's size.
// The seven are two constants, two divisions, a reciprocal, the sum with the decay and the product.
//
// e(p') = e(a m' / d) + (u + min(u, k) + 4uk) |p| + u |p'|, with no second term if k is 0.
#include "lib/reference/rules/adam.h"

#include <algorithm>

#include "lib/core/host/vectorised.h"
#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

struct AdamTerms {
  AdamTerms(const reference::Update& step, const Roundoff& errors)
      : adam(step),
        roundoff(errors),
        first(errors.of_average(step.values.beta1)),
        second(errors.of_average(step.values.beta2)),
        denominator(5 * errors.rounding + 2 * kFastMath +
                    correction_error(step.values.beta2, step) / 2),
        update(7 * errors.rounding + 2 * kFastMath + correction_error(step.values.beta1, step) +
               (step.eps_is_corrected ? correction_error(step.values.beta2, step) / 2 : 0)),
        decay(errors.of_decay(adam.k)) {}

  double decay_error(double p) const {
    return decay * std::fabs(p) + roundoff.underflow * (4 + adam.a);
  }

  reference::Rule<Algorithm::adam, double> adam;
  Roundoff roundoff;
  Roundoff::Average first;
  Roundoff::Average second;
  double denominator;  // of sqrt(v) * c, relative, beyond that of v
  double update;       // of a * m / d, relative, beyond those of m and d
  double decay;        // what |p| adds when the decay is decoupled
};

// What one of estimate_adam's loops leaves for a later one.
struct alignas(64) AdamTile {
  std::array<double, kTileLength> g;
  std::array<double, kTileLength> g_error;
  std::array<double, kTileLength> root;
  std::array<double, kTileLength> root_error;
  std::array<double, kTileLength> ratio;
  // The update's error, before its own roundings, is the first of these over the second.
  std::array<double, kTileLength> numerator;
  std::array<double, kTileLength> least_d;
};

// The new moments, and the errors of the gradient and of the second moment.
void begin_adam_tile(const AdamTerms& t, const TileInputs& in, AdamTile& tile,
                     TileEstimates* __restrict out) {
  const auto& adam = t.adam;
  const double u = t.roundoff.rounding;
  const double tiny = t.roundoff.underflow;
  for (size_t i = 0; i < in.grad.size(); ++i) {
    const auto next = adam(in.grad[i], in.weight[i], in.moments_at(i));
    tile.g[i] = std::fabs(next.g);
    for (size_t k = 0; k < 3; ++k) out->moments[k].value[i] = next.moments[k];
  }
  for (size_t i = 0; i < in.grad.size(); ++i) {
    const double old_v = in.moments[1][i];
    const double v = out->moments[1].value[i];
    const double v_used = out->moments[2].value[i];
    tile.root[i] = std::sqrt(v_used);
    const double g = tile.g[i];
    const double g_error = tile.g_error[i] =
        t.roundoff.of_gradient(adam.gradient, in.grad[i], std::fabs(in.weight[i]), g);
    const double square_error = g_error * (2 * g + g_error) + u * g * g + tiny;
    const double v_error = t.second.old_value * std::fabs(old_v) + t.second.new_value * g * g +
                           u * v + adam.w2 * square_error + 4 * tiny;
    // A maximum is no further off than its operands.
    out->moments[1].bound[i] = out->moments[2].bound[i] = v_error;
    out->moments[1].peak[i] = out->moments[2].peak[i] =
        std::max(g * g + square_error, v_used + v_error);
  }
}

// The error of the first moment, and the new weight with its own.
void finish_adam_tile(const AdamTerms& t, const TileInputs& in, AdamTile& tile,
                      TileEstimates* __restrict out) {
  const auto& adam = t.adam;
  const double u = t.roundoff.rounding;
  const double tiny = t.roundoff.underflow;
  const double least_eps = std::max(adam.eps * (1 - 4 * u) - tiny, 0.0);
  for (size_t i = 0; i < in.grad.size(); ++i) {
    // The root is concave, so it moves further down than up; near zero, sqrt(e) <= root + gap.
    const double least_v = out->moments[2].value[i] - out->moments[2].bound[i];
    const double gap = std::sqrt(std::fabs(least_v));
    tile.root_error[i] = tile.root[i] - std::copysign(gap, least_v);

    const double old_m = std::fabs(in.moments[0][i]);
    out->moments[0].bound[i] = t.first.old_value * old_m + t.first.new_value * tile.g[i] +
                               u * std::fabs(out->moments[0].value[i]) + adam.w1 * tile.g_error[i] +
                               4 * tiny;
    out->weight.peak[i] = out->moments[0].peak[i] = tile.g[i] + tile.g_error[i] + old_m;
  }
  for (size_t i = 0; i < in.grad.size(); ++i) {
    const auto move = adam.moved(in.weight[i], out->moments[0].value[i], tile.root[i]);
    out->weight.value[i] = move.p;
    const double ratio = tile.ratio[i] = std::fabs(move.ratio);
    const double root_error = tile.root_error[i];
    const double d_error = adam.c * (root_error + (tile.root[i] + root_error) * t.denominator) +
                           u * (3 * adam.eps + move.d) + 3 * tiny;
    tile.least_d[i] = std::max(move.d - d_error, least_eps);
    tile.numerator[i] = adam.a * (out->moments[0].bound[i] + ratio * d_error) + tiny * (1 + adam.a);
  }
  for (size_t i = 0; i < in.grad.size(); ++i) {
    const double update_error = tile.numerator[i] / tile.least_d[i];
    const double with_roundings = update_error + (adam.a * tile.ratio[i] + update_error) * t.update;
    // An infinite second moment leaves only the decay.
    out->weight.bound[i] = (out->moments[1].peak[i] == kInfinity ? 0 : with_roundings) +
                           t.decay_error(in.weight[i]) + u * std::fabs(out->weight.value[i]);
  }
}

// One loop would wait on two roots and two divisions in turn. Here each has a loop of its own, with
// other work beside it.
OPTBENCH_VECTORISED void estimate_adam(AdamTerms t, const TileInputs in,
                                       TileEstimates* __restrict out) {
  AdamTile tile;
  if (t.adam.amsgrad > 0 || t.adam.gradient.coupled > 0) {
    begin_adam_tile(t, in, tile, out);
  } else {
    // Once it knows these, the compiler leaves amsgrad and the coupled decay out of this copy.
    t.adam.amsgrad = t.adam.gradient.coupled = t.adam.gradient.wd = 0;
    begin_adam_tile(t, in, tile, out);
  }
  finish_adam_tile(t, in, tile, out);
}

class AdamBound final : public StepBound {
 public:
  AdamBound(const reference::Update& update, const Roundoff& roundoff) : t_(update, roundoff) {}

  // An implementation may correct the second moment before it takes the root. If that overflows,
  // only the decay is left.
  std::vector<Estimates> other_weights(const TileEstimates& tile) const override {
    std::vector<Estimates> windows(1);
    for (size_t i = 0; i < tile.inputs.grad.size(); ++i) {
      const double p = windows[0].value[i] = decayed(tile, i);
      const bool may_overflow = tile.moments[1].peak[i] * t_.adam.c * t_.adam.c > math_max_;
      windows[0].bound[i] =
          may_overflow ? t_.decay_error(tile.inputs.weight[i]) + t_.roundoff.rounding * std::fabs(p)
                       : kNoBound;
    }
    return windows;
  }

  Shift shift_from_stored(const TileEstimates& tile, size_t i,
                          const PerMoment<double>& stored) const override {
    const auto update = [&](double m, double v) {
      return t_.adam.a * m / (std::sqrt(v) * t_.adam.c + t_.adam.eps);
    };
    const double shift = update(tile.moments[0].value[i], tile.moments[2].value[i]) -
                         update(stored[0], stored[t_.adam.amsgrad > 0 ? 2 : 1]);
    return {shift, std::fabs(shift) * (t_.update + t_.denominator)};
  }

  // fp16 arithmetic may make eps zero, and leave no bound. But eps is there to keep a weight
  // finite.
  bool must_stay_finite(const TileEstimates& tile, size_t i) const override {
    return t_.adam.eps > 0 && t_.roundoff.dtype == DType::fp16 &&
           tile.moments[0].peak[i] <= math_max_ && tile.moments[1].peak[i] <= math_max_;
  }

  bool shows_eps(const TileEstimates& tile, size_t i) const override {
    const double root = std::sqrt(tile.moments[2].value[i]) * t_.adam.c;
    const double update = std::fabs(decayed(tile, i) - tile.weight.value[i]);
    return root == 0 || update * t_.adam.eps > tile.weight.bound[i] * root;
  }

  Decay decay() const override {
    return {t_.adam.k, t_.adam.gradient.coupled * t_.adam.gradient.wd * t_.adam.w1};
  }

  double of_sum(Slot slot, double held, double change, double count) const override {
    const Roundoff& r = t_.roundoff;
    const double u = r.rounding;
    const double g_error = r.of_summed_gradient();
    const double flushes = r.of_flushes(count);
    if (slot == Slot::exp_avg)
      return r.of_summed_average(t_.first, t_.adam.w1, g_error, held, change) + flushes;
    if (!is_weight(slot))
      return r.of_summed_average(t_.second, t_.adam.w2, u + g_error * (2 + g_error), held, change) +
             flushes;
    const double d_error = t_.denominator + 4 * u;
    if (d_error >= 1) return kInfinity;
    return (t_.decay + u) * held + ((1 + t_.update) / (1 - d_error) - 1 + u) * change +
           flushes * (1 + t_.adam.a);
  }

 private:
  void fill(TileEstimates& tile) const override { estimate_adam(t_, tile.inputs, &tile); }

  double decayed(const TileEstimates& tile, size_t i) const {
    return tile.inputs.weight[i] - t_.adam.k * tile.inputs.weight[i];
  }

  AdamTerms t_;
  double math_max_ = traits(t_.roundoff.dtype).max;
};

}  // namespace

std::unique_ptr<StepBound> make_adam_bound(const reference::Update& update,
                                           const Roundoff& roundoff) {
  return std::make_unique<AdamBound>(update, roundoff);
}

}  // namespace optbench::verify
