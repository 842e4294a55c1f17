// SGD's step bound, in the names that step_bound.cpp defines. The step is b' = mu b + w g and
// p' = p - lr x, where w = 1 - dampening, and x is b' or Nesterov's g + mu b'.
//   e(b') = u (2 mu |b| + 2w |g| + |b'|) + h |g| + w e(g)     h is the dampening's error in fp32
//   e(p') = lr (e(x) + 2u |x|) + u |p'|
// Each product has its constant's rounding and its own, so Nesterov's x adds three roundings.
#include "lib/reference/rules/sgd.h"

#include "lib/core/host/vectorised.h"
#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

struct SgdTerms {
  reference::Rule<Algorithm::sgd, double> sgd;
  Roundoff roundoff;
  Roundoff::Average buffer;
};

OPTBENCH_VECTORISED void estimate_sgd(const SgdTerms t, const TileInputs in,
                                      TileEstimates* __restrict out) {
  const auto& sgd = t.sgd;
  const double u = t.roundoff.rounding;
  const double tiny = t.roundoff.underflow;
  for (size_t i = 0; i < in.grad.size(); ++i) {
    const auto next = sgd(in.grad[i], in.weight[i], in.moments_at(i));
    const double g = std::fabs(next.g);
    const double old = std::fabs(in.moments[0][i]);
    const double buffer = std::fabs(next.moments[0]);
    const double direction = std::fabs(next.direction);
    const double g_error =
        t.roundoff.of_gradient(sgd.gradient, in.grad[i], std::fabs(in.weight[i]), g);
    const double averaged_error =
        t.buffer.old_value * old + t.buffer.new_value * g + u * buffer + sgd.w * g_error + 4 * tiny;
    const double buffer_error = sgd.remembers > 0 ? averaged_error : g_error;
    const double ahead_error =
        g_error + sgd.mu * (buffer_error + 2 * u * buffer) + u * direction + 2 * tiny;
    const double direction_error = sgd.nesterov > 0 ? ahead_error : buffer_error;
    out->weight.value[i] = next.p;
    out->weight.bound[i] =
        sgd.lr * (direction_error + 2 * u * direction) + u * std::fabs(next.p) + 3 * tiny;
    out->moments[0].value[i] = next.moments[0];
    out->moments[0].bound[i] = buffer_error;
    out->weight.peak[i] = out->moments[0].peak[i] = 2 * (g + g_error) + old;
  }
}

class SgdBound final : public StepBound {
 public:
  SgdBound(const reference::Update& update, const Roundoff& roundoff)
      : t_{decltype(t_.sgd)(update),
           roundoff,
           {2 * roundoff.rounding * update.values.momentum,
            2 * roundoff.rounding * (1 - update.values.dampening) +
                fp32_shift(update.values.dampening)}} {}

  Shift shift_from_stored(const TileEstimates& tile, size_t i,
                          const PerMoment<double>& stored) const override {
    const double factor = t_.sgd.lr * (t_.sgd.nesterov > 0 ? t_.sgd.mu : 1);
    const double shift = factor * (tile.moments[0].value[i] - stored[0]);
    // The momentum's and the lr's roundings, their products, and Nesterov's sum.
    return {shift, 5 * t_.roundoff.rounding * std::fabs(shift)};
  }

  Decay decay() const override {
    const double in_buffer = t_.sgd.gradient.wd * t_.sgd.w;
    return {t_.sgd.lr * in_buffer, in_buffer};
  }

  double of_sum(Slot slot, double held, double change, double count) const override {
    const Roundoff& r = t_.roundoff;
    const double g_error = r.of_summed_gradient();
    return r.of_flushes(count) +
           (is_weight(slot) ? r.rounding * held + (g_error + 6 * r.rounding) * change
                            : r.of_summed_average(t_.buffer, t_.sgd.w, g_error, held, change));
  }

 private:
  void fill(TileEstimates& tile) const override { estimate_sgd(t_, tile.inputs, &tile); }

  SgdTerms t_;
};

}  // namespace

std::unique_ptr<StepBound> make_sgd_bound(const reference::Update& update,
                                          const Roundoff& roundoff) {
  return std::make_unique<SgdBound>(update, roundoff);
}

}  // namespace optbench::verify
