// Every sum in Adafactor has terms that are not negative, so the direction has one relative bound
// for the whole tensor. That also bounds its RMS, and through that the step size.
#include "lib/reference/rules/adafactor.h"

#include "lib/verify/bounds/tensor_sums.h"

namespace optbench::verify {
namespace {

class AdafactorBound final : public StepBound {
 public:
  AdafactorBound(const reference::Update& update, const Roundoff& roundoff)
      : rule_(update), means_(update.means), r_(roundoff), why_(why_means_fail(update, roundoff)) {
    knows_moments_ = !rule_.is_factored || (means_ && !means_->old_rows.empty());
    if (!(rule_.w > 0 && rule_.w <= 1)) {
      knows_moments_ = false;
      why_ = "its beta2_decay makes no average";
    }
    if (why_.empty() && !knows_moments_) why_ = "the sums over its rows are not at hand";
    if (why_.empty() && may_overflow()) why_ = "its sums of squares overflow";
    if (why_.empty()) bound_the_step();
  }

  std::string_view why_unbounded() const override { return why_; }

  Shift shift_from_stored(const TileEstimates& tile, size_t i,
                          const PerMoment<double>& stored) const override {
    return {has_momentum() ? tile.moments[2].value[i] - stored[2] : 0, 0};
  }

  Decay decay() const override { return {k_, 0}; }

  Factors factors_of(Slot slot) const override {
    if (slot == Slot::exp_avg) return {rule_.b1, rule_.w1 * a_};
    return {1 - k_, has_momentum() ? -1 : -a_};
  }

  double of_sum(Slot slot, double held, double change, double count) const override {
    const double flushes = r_.of_flushes(count) + count * flush_;
    if (slot == Slot::row_var)
      return flushes +
             r_.of_summed_average(r_.of_average(rule_.b), rule_.w, term_error(1), held, change);
    if (!why_.empty()) return kInfinity;
    const double step = a_ > 0 ? step_error_ / a_ : 0;
    if (slot == Slot::exp_avg)
      return flushes + count * step_flush_ +
             r_.of_summed_average(r_.of_average(rule_.b1), rule_.w1, step, held, change);
    return flushes + count * step_flush_ + (decay_error_ + r_.rounding) * held +
           ((has_momentum() ? 0 : step) + 2 * r_.rounding) * change;
  }

 private:
  bool has_momentum() const { return rule_.b1 > 0; }

  // Of a mean of `count` squares, relative. It may be a norm that is squared and divided, and has
  // eps1 added. Its weight may come from powf, and the recorder saves such a norm in fp32.
  double term_error(int64_t count) const {
    return r_.scaling * (2 + r_.scaling) + 7 * r_.rounding + error_of_sum(count) + 4 * kFastMath;
  }

  // Of a row's or a column's sum, and in PyTorch's form of the product of their moments.
  bool may_overflow() const {
    const auto size = static_cast<double>(rule_.stack.rows * rule_.stack.columns);
    for (size_t matrix = 0; matrix < means_->old_rows.size(); ++matrix) {
      const double mean = rule_.mean_of_rows(*means_, static_cast<int64_t>(matrix));
      const double largest = std::max(mean / rule_.w, rule_.adds_eps ? 0 : mean * mean) * size;
      // transformers divides a row's moment, which is at least w eps1, by that mean.
      const bool underflows = rule_.adds_eps && rule_.w * rule_.added < mean * kFlushedToZero;
      if (!(largest < math_max_ / 4) || underflows) return true;
    }
    return false;
  }

  // Of the direction, in its logarithm.
  double direction_error() const {
    const reference::Stack& stack = rule_.stack;
    const double row = error_of_average(r_, rule_.b, term_error(stack.columns));
    double in_square = in_logarithm(row);
    if (rule_.is_factored)
      in_square += in_logarithm(error_of_average(r_, rule_.b, term_error(stack.rows))) +
                   in_logarithm(row + error_of_sum(stack.rows)) + 4 * r_.rounding;
    // What underflow adds is largest, relative to the square of the divisor, where that is least.
    const double least = rule_.least;
    const auto sides = static_cast<double>(stack.rows + stack.columns);
    const double flushed = rule_.adds_eps
                               ? 3 * flush_ / (rule_.w * rule_.added)
                               : (flush_ * sides + r_.underflow / least) / (least * least);
    return (in_square + in_logarithm(flushed)) / 2 + in_logarithm(r_.scaling) + 5 * r_.rounding +
           3 * kFastMath;
  }

  void bound_the_step() {
    const double u = r_.rounding;
    const double d_error = direction_error() + in_logarithm(means_->slack);
    const double weight = std::sqrt(means_->weights);
    const double direction = std::sqrt(means_->directions);
    const double least_divisor = std::max(rule_.least, std::sqrt(rule_.w * rule_.added));
    const double d_flush = r_.underflow + g_flush_ / least_divisor;
    const Interval weights = rms_interval(r_, weight, 0, means_->elements);
    const Interval directions =
        rms_interval(r_, direction, direction * std::expm1(d_error) + d_flush, means_->elements);
    // The lr, its product with the RMS, the threshold, two divisions and the product with d.
    const Interval step = Interval::around(
        rule_.alpha(weights.low) / rule_.clipping(directions.high),
        rule_.alpha(weights.high) / rule_.clipping(directions.low), d_error + 6 * u + kFastMath);
    if (!std::isfinite(step.high + d_flush)) {
      why_ = "its eps1 is too small to keep the divisor from underflowing";
      return;
    }
    a_ = rule_.alpha(weight) / rule_.clipping(direction);
    k_ = rule_.decay(weight);
    step_error_ = step.distance_from(a_);
    step_flush_ = step.high * d_flush + 4 * r_.underflow;
    decay_error_ = r_.of_decay(k_) +
                   Interval{rule_.decay(weights.low), rule_.decay(weights.high)}.distance_from(k_);
  }

  // `square` is the mean of `count` squares that the step adds.
  void set_moment(Estimates& out, size_t i, double old, double next, double square,
                  int64_t count) const {
    const double term = square + rule_.added;
    out.value[i] = next;
    out.peak[i] = std::max(term * static_cast<double>(count), old);
    out.bound[i] =
        r_.of_averaged(average_, rule_.w, old, term, term * term_error(count) + flush_, next);
    // As a lerp, an average with an infinite term is infinite or NaN.
    if (!(out.peak[i] < math_max_ / 2)) out.bound[i] = kNoBound;
  }

  // Gives the direction.
  double estimate_moments(TileEstimates& tile, size_t i) const {
    static const reference::TensorMeans none;
    const reference::TensorMeans& means = means_ ? *means_ : none;
    const PerMoment<double> old = tile.inputs.moments_at(i);
    const double g = rule_.gradient(tile.inputs.grad[i], 0);
    const reference::Stack& stack = rule_.stack;
    const int64_t element = rule_.is_factored ? means.element_at(tile.inputs.begin + i) : 0;
    const auto next = rule_.direction(means, element, g, old);
    if (!rule_.is_factored) {
      set_moment(tile.moments[0], i, old[0], next.row, g * g, 1);
      return next.d;
    }
    set_moment(tile.moments[0], i, old[0], next.row,
               rule_.scaled(means.rows[static_cast<size_t>(stack.row_of(element))]), stack.columns);
    set_moment(tile.moments[1], i, old[1], next.column,
               rule_.scaled(means.columns[static_cast<size_t>(stack.column_of(element))]),
               stack.rows);
    return next.d;
  }

  void fill(TileEstimates& tile) const override {
    for (size_t i = 0; i < tile.inputs.grad.size(); ++i) {
      tile.leave_unbounded(i);
      if (!knows_moments_) continue;
      const double d = estimate_moments(tile, i);
      if (!why_.empty() || std::isnan(tile.moments[0].bound[i])) continue;
      double step = a_ * d;
      double error = step_error_ * std::fabs(d) + step_flush_;
      if (has_momentum()) {
        const double old = tile.inputs.moments[2][i];
        const double m = rule_.b1 * old + rule_.w1 * step;
        error = r_.of_averaged(r_.of_average(rule_.b1), rule_.w1, old, step, error, m);
        step = tile.moments[2].value[i] = m;
        tile.moments[2].bound[i] = error;
      }
      const double p = tile.inputs.weight[i];
      tile.weight.value[i] = p - (step + k_ * p);
      tile.weight.bound[i] =
          error + decay_error_ * std::fabs(p) + r_.rounding * std::fabs(tile.weight.value[i]);
    }
  }

  reference::Rule<Algorithm::adafactor, double> rule_;
  std::shared_ptr<const reference::TensorMeans> means_;
  Roundoff r_;
  std::string_view why_;
  Roundoff::Average average_ = r_.of_average(rule_.b);
  double math_max_ = traits(r_.dtype).max;
  // What underflow adds to a gradient, and to a moment. 2 |g| e is at most u g^2 + e^2 / u.
  double g_flush_ = r_.grad_underflow * (1 + std::fabs(rule_.gradient.s));
  double flush_ = 6 * r_.underflow + 2 * g_flush_ * g_flush_ / r_.rounding;
  bool knows_moments_ = false;
  double a_ = 0;           // the step is a d
  double k_ = 0;           // the decay is k p
  double step_error_ = 0;  // what |d| adds to the step's error
  double step_flush_ = 0;
  double decay_error_ = 0;  // what |p| adds
};

}  // namespace

std::unique_ptr<StepBound> make_adafactor_bound(const reference::Update& update,
                                                const Roundoff& roundoff) {
  return std::make_unique<AdafactorBound>(update, roundoff);
}

}  // namespace optbench::verify
