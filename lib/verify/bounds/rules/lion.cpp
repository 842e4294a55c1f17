// A sign has no small errors: it is right, or the weight is off by lr or twice that. So the
// weight's bound holds only its own roundings. Where the sign's argument is within its own bound of
// zero, each of the three signs is honest and has such a window, and nothing between them is.
#include "lib/reference/rules/lion.h"

#include "lib/core/host/vectorised.h"
#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

// The lr, its product with a sum of the sign and the decay, that sum, and a subtraction that comes
// before the decay's.
constexpr double kRoundingsOfLr = 4;

struct LionTerms {
  LionTerms(const reference::Update& update, const Roundoff& errors)
      : lion(update),
        roundoff(errors),
        blend(errors.of_average(update.values.beta1)),
        moment(errors.of_average(update.values.beta2)),
        decay(errors.of_decay(lion.k)) {}

  double weight_error(double p, double sign) const {
    return roundoff.rounding * (kRoundingsOfLr * lion.lr + std::fabs(lion.moved(p, sign))) +
           decay * std::fabs(p) + 4 * roundoff.underflow;
  }

  reference::Rule<Algorithm::lion, double> lion;
  Roundoff roundoff;
  Roundoff::Average blend;
  Roundoff::Average moment;
  double decay;
};

OPTBENCH_VECTORISED void estimate_lion(const LionTerms t, const TileInputs in,
                                       TileEstimates* __restrict out) {
  for (size_t i = 0; i < in.grad.size(); ++i) {
    const double p = in.weight[i];
    const double old = in.moments[0][i];
    const auto next = t.lion(in.grad[i], p, in.moments_at(i));
    const double g_error = t.roundoff.of_gradient(t.lion.gradient, in.grad[i], 0, 0);
    // Programs differ on the sign of a NaN, and on whether an infinite moment makes one.
    const bool is_finite = std::fabs(next.blend) < kInfinity;
    const double error = t.weight_error(p, next.sign);
    out->weight.value[i] = t.lion.moved(p, is_finite ? next.sign : 0);
    out->weight.bound[i] = is_finite ? error : kNoBound;
    out->weight.peak[i] = 0;
    out->moments[0].value[i] = next.moments[0];
    out->moments[0].bound[i] =
        t.roundoff.of_averaged(t.moment, t.lion.w2, old, next.g, g_error, next.moments[0]);
    out->moments[0].peak[i] = std::fabs(next.g) + g_error + std::fabs(old);
  }
}

class LionBound final : public StepBound {
 public:
  LionBound(const reference::Update& update, const Roundoff& roundoff) : t_(update, roundoff) {}

  std::vector<Estimates> other_weights(const TileEstimates& tile) const override {
    std::vector<Estimates> windows(3);
    for (size_t i = 0; i < tile.inputs.grad.size(); ++i) {
      const bool is_open = may_have_any_sign(tile, i);
      double sign = -1;
      for (Estimates& window : windows) {
        window.value[i] = t_.lion.moved(tile.inputs.weight[i], sign);
        window.bound[i] = is_open ? t_.weight_error(tile.inputs.weight[i], sign) : kNoBound;
        ++sign;
      }
    }
    return windows;
  }

  Decay decay() const override { return {t_.lion.k, 0}; }

  // The recorder allows for the signs that may go either way, since only it sees their arguments.
  double of_sum(Slot slot, double held, double change, double count) const override {
    const Roundoff& r = t_.roundoff;
    return r.of_flushes(count) +
           (is_weight(slot)
                ? (t_.decay + r.rounding) * held + (kRoundingsOfLr + 1) * r.rounding * change
                : r.of_summed_average(t_.moment, t_.lion.w2, r.of_summed_gradient(), held, change));
  }

 private:
  void fill(TileEstimates& tile) const override { estimate_lion(t_, tile.inputs, &tile); }

  bool may_have_any_sign(const TileEstimates& tile, size_t i) const {
    const double grad = tile.inputs.grad[i];
    const double old = tile.inputs.moments[0][i];
    // No order of operations makes anything but zero of two zeros.
    if (grad == 0 && old == 0) return false;
    // As a lerp, the blend has the difference of the two, which may overflow.
    if (tile.moments[0].peak[i] > math_max_) return true;
    const auto next = t_.lion(grad, 0, tile.inputs.moments_at(i));
    const double g_error = t_.roundoff.of_gradient(t_.lion.gradient, grad, 0, 0);
    return std::fabs(next.blend) <=
           t_.roundoff.of_averaged(t_.blend, t_.lion.w1, old, next.g, g_error, next.blend);
  }

  LionTerms t_;
  double math_max_ = traits(t_.roundoff.dtype).max;
};

}  // namespace

std::unique_ptr<StepBound> make_lion_bound(const reference::Update& update,
                                           const Roundoff& roundoff) {
  return std::make_unique<LionBound>(update, roundoff);
}

}  // namespace optbench::verify
