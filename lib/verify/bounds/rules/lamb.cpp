// Each direction's error is a share of its size, which is what it would be if the first moment's
// terms did not cancel. By the triangle inequality, the norm of those sizes then bounds the error
// of the update's norm, and through that of the trust ratio.
#include "lib/reference/rules/lamb.h"

#include "lib/verify/bounds/tensor_sums.h"

namespace optbench::verify {
namespace {

// The recorder and the judge have the same norm, but the judge rounds its scale to fp32.
constexpr double kSameClip = 2 * kFp32Roundoff;

class LambBound final : public StepBound {
 public:
  LambBound(const reference::Update& update, const Roundoff& roundoff)
      : rule_(update),
        r_(roundoff),
        why_(why_means_fail(update, roundoff)),
        g_error_(r_.scaling + clip_error(update)),
        knows_moments_(rule_.clip > 0) {
    if (!knows_moments_) why_ = "the norm that it clips by is not at hand, or is not finite";
    // The recorder must take the directions before the step, and a shard's cannot know the norm.
    has_other_clip_ =
        !update.means || !(std::fabs(update.means->clip - rule_.clip) <= kSameClip * rule_.clip);
    if (why_.empty() && has_other_clip_ && update.means->logical)
      why_ = "it clips by a norm over several ranks";
    if (why_.empty()) bound_the_step(update);
  }

  std::string_view why_unbounded() const override { return why_; }

  bool shows_eps(const TileEstimates& tile, size_t i) const override {
    const double root = std::sqrt(tile.moments[1].value[i]) * rule_.c2;
    const double step = a_ * rule_.c1 * std::fabs(tile.moments[0].value[i]) / (root + rule_.eps);
    return root == 0 || step * rule_.eps > tile.weight.bound[i] * root;
  }

  Decay decay() const override { return {a_ * rule_.inner_decay + rule_.k, 0}; }

  Factors factors_of(Slot /*slot*/) const override { return {1 - decay().in_weight, -a_}; }

  double of_sum(Slot slot, double held, double change, double count) const override {
    const double u = r_.rounding;
    const double g_error = g_error_ + 3 * u;
    const double flushes = r_.of_flushes(count) + count * (g_flush_ + v_flush_);
    if (!knows_moments_ || has_other_clip_) return kInfinity;
    if (slot == Slot::exp_avg)
      return flushes + r_.of_summed_average(first_, rule_.w1, g_error, held, change);
    if (!is_weight(slot))
      return flushes +
             r_.of_summed_average(second_, rule_.w2, u + g_error * (2 + g_error), held, change);
    if (!why_.empty()) return kInfinity;
    const double share = a_ > 0 ? (a_error_ + (a_ + a_error_) * (d_error_ + 3 * u)) / a_ : 0;
    return flushes + (r_.of_decay(rule_.k) + u + share * a_ * rule_.inner_decay) * held +
           (share + u) * change;
  }

 private:
  // Of LAMB's own clip factor, relative. That is exactly 1 where the norm is well below the limit.
  double clip_error(const reference::Update& update) const {
    const double limit = update.values["max_grad_norm"];
    const double error = std::expm1(in_logarithm(error_of_sum(update.longest_tensor)) / 2 +
                                    in_logarithm(r_.scaling) + 7 * r_.rounding + 2 * kFastMath);
    return limit > 0 && update.gradient_norm * (1 + error) > limit ? error : 0;
  }

  // Of a direction, as a share of its size.
  double direction_error(const reference::Update& update) const {
    const double u = r_.rounding;
    const double m = u + std::max(first_.old_value, first_.new_value / rule_.w1 + g_error_);
    const double v = error_of_average(r_, rule_.b2, 2 * u + g_error_ * (2 + g_error_));
    const double flushed = std::sqrt(v_flush_) * rule_.c2 / rule_.eps;
    return std::expm1(in_logarithm(m) + in_logarithm(v) / 2 + in_logarithm(flushed) + 8 * u +
                      3 * kFastMath + corrections(update));
  }

  static double corrections(const reference::Update& update) {
    return correction_error(update.values.beta1, update) +
           correction_error(update.values.beta2, update) / 2;
  }

  void bound_the_step(const reference::Update& update) {
    const reference::TensorMeans& means = *update.means;
    const double u = r_.rounding;
    d_error_ = direction_error(update);
    d_flush_ = (4 * r_.underflow + g_flush_) * rule_.c1 / rule_.eps + 4 * r_.underflow;
    const double weight = std::sqrt(means.weights);
    const double rms = rule_.rms_of_update(means);
    const double error = (d_error_ + 3 * u) * std::sqrt(means.magnitudes) +
                         3 * u * rule_.inner_decay * weight + d_flush_;
    const Interval weights = rms_interval(r_, weight, 0, means.elements);
    const Interval updates = rms_interval(r_, rms, error, means.elements);
    a_ = rule_.step_size(means);
    // With an update of zeros, the ratio does not matter. At any other zero it jumps.
    const bool is_idle = means.magnitudes == 0 && rule_.inner_decay * weight == 0;
    const bool jumps = !is_idle && weight > 0 && (weights.low == 0 || updates.low == 0);
    const auto size = [&](double of_weight, double of_update) {
      return is_idle ? a_ : rule_.lr * rule_.trust_ratio(of_weight, of_update, means.elements);
    };
    a_error_ = Interval::around(size(weights.low, updates.high), size(weights.high, updates.low),
                                6 * u + kFastMath + corrections(update))
                   .distance_from(a_);
    if (rule_.adapts && jumps) why_ = "a norm in its trust ratio is too near zero";
    if (!std::isfinite(d_error_ + d_flush_))
      why_ = "its eps is too small to keep the divisor from underflowing";
  }

  void fill(TileEstimates& tile) const override {
    const double u = r_.rounding;
    for (size_t i = 0; i < tile.inputs.grad.size(); ++i) {
      tile.leave_unbounded(i);
      if (!knows_moments_) continue;
      const PerMoment<double> old = tile.inputs.moments_at(i);
      const auto next = rule_.direction(rule_.gradient(tile.inputs.grad[i], 0), old);
      const double g = std::fabs(next.g);
      const double g_error = g_error_ * g + g_flush_;
      const double square_error = g_error * (2 * g + g_error) + u * g * g + r_.underflow;
      tile.moments[0].value[i] = next.m;
      tile.moments[0].bound[i] = r_.of_averaged(first_, rule_.w1, old[0], g, g_error, next.m);
      tile.moments[0].peak[i] = g + g_error + std::fabs(old[0]);
      tile.moments[1].value[i] = next.v;
      tile.moments[1].bound[i] =
          r_.of_averaged(second_, rule_.w2, old[1], g * g, square_error, next.v);
      tile.moments[1].peak[i] = std::max(g * g + square_error, next.v + tile.moments[1].bound[i]);
      if (!why_.empty()) continue;
      const double p = std::fabs(tile.inputs.weight[i]);
      const double update = std::fabs(next.d + rule_.inner_decay * tile.inputs.weight[i]);
      const double error =
          (d_error_ + 3 * u) * next.size + 3 * u * rule_.inner_decay * p + d_flush_;
      tile.weight.value[i] = rule_.moved(tile.inputs.weight[i], next.d, a_);
      tile.weight.bound[i] = a_error_ * update + (a_ + a_error_) * error +
                             r_.of_decay(rule_.k) * p + u * std::fabs(tile.weight.value[i]) +
                             4 * r_.underflow;
    }
  }

  reference::Rule<Algorithm::lamb, double> rule_;
  Roundoff r_;
  std::string_view why_;
  double g_error_;  // relative
  bool knows_moments_;
  bool has_other_clip_ = false;
  Roundoff::Average first_ = r_.of_average(rule_.b1);
  Roundoff::Average second_ = r_.of_average(rule_.b2);
  // What underflow adds to a gradient, to the second moment and to a direction.
  double g_flush_ = r_.grad_underflow * (2 + std::fabs(rule_.gradient.s));
  double v_flush_ = 6 * r_.underflow + 2 * g_flush_ * g_flush_ / r_.rounding;
  double d_flush_ = 0;
  double d_error_ = 0;
  double a_ = 0;  // the step size, with the trust ratio
  double a_error_ = 0;
};

}  // namespace

std::unique_ptr<StepBound> make_lamb_bound(const reference::Update& update,
                                           const Roundoff& roundoff) {
  return std::make_unique<LambBound>(update, roundoff);
}

}  // namespace optbench::verify
