#include "lib/verify/bounds/formula_bound.h"

#include <algorithm>

namespace optbench::verify {
namespace {

// A formula in exact arithmetic, under some settings.
class ExactStep {
 public:
  ExactStep(FormulaMakers makers, const reference::Update& update)
      : math_(update.values),
        formula_(makers.exact(math_, update.values, update.t)),
        step_(update) {}

  // Gives element i's new weight, and the Math that has its new moments.
  std::pair<double, reference::ExactMath> of(
      const TileInputs& in, size_t i, const PerMoment<std::optional<double>>& taken = {}) const {
    reference::ExactMath math = math_;
    math.before = in.moments_at(i);
    math.taken = taken;
    const double weight = reference::advance(formula_, step_, math, in.grad[i], in.weight[i]);
    return {weight, math};
  }

 private:
  reference::ExactMath math_;
  FormulaMakers::Made<reference::ExactMath> formula_;
  reference::WeightStep step_;
};

reference::Update with_zero(reference::Update update, double Hyperparameters::*setting) {
  update.values.*setting = 0;
  return update;
}

class FormulaBound final : public StepBound {
 public:
  FormulaBound(FormulaMakers makers, const reference::Update& update, const Roundoff& roundoff)
      : values_(update.values),
        roundoff_(roundoff),
        step_(update),
        math_(values_, roundoff),
        formula_(makers.rounded(math_, values_, update.t)),
        exact_(makers, update),
        without_eps_(makers, with_zero(update, &Hyperparameters::eps)),
        without_decay_(makers, with_zero(update, &Hyperparameters::weight_decay)),
        // The shares depend on no input, so any element gives them.
        shares_(math_),
        update_shares_(formula_(shares_, math_.gradient(step_.gradient, 1, 0))) {}

  Shift shift_from_stored(const TileEstimates& tile, size_t i,
                          const PerMoment<double>& stored) const override {
    PerMoment<std::optional<double>> taken;
    std::ranges::copy(stored, taken.begin());
    const double shift = exact_.of(tile.inputs, i, taken).first - tile.weight.value[i];
    return {shift, std::fabs(shift) * update_shares_.share};
  }

  // fp16 arithmetic may make eps zero, and leave no bound. But eps is there to keep a weight
  // finite.
  bool must_stay_finite(const TileEstimates& tile, size_t i) const override {
    return values_.eps > 0 && roundoff_.dtype == DType::fp16 &&
           std::isfinite(tile.moments[0].bound[i] + tile.moments[1].bound[i]);
  }

  bool shows_eps(const TileEstimates& tile, size_t i) const override {
    return differs(without_eps_, tile, i);
  }

  bool shows_decay(const TileEstimates& tile) const override {
    for (size_t i = 0; values_.weight_decay > 0 && i < tile.inputs.grad.size(); ++i) {
      if (differs(without_decay_, tile, i)) return true;
    }
    return false;
  }

  Decay decay() const override { return {0, 0}; }

  double of_sum(Slot slot, double held, double change, double count) const override {
    const double u = roundoff_.rounding;
    const double flushes = roundoff_.of_flushes(count);
    if (slot == Slot::compensated_weight)
      return of_compensated_weight() * held + (update_shares_.share + 4 * u) * change + flushes;
    if (is_weight(slot))
      return (roundoff_.of_decay(step_.decay) + update_shares_.subtractions * u) * held +
             (update_shares_.share + 4 * u) * change + flushes;
    // An old moment meets at most five roundings, and a beta that was rounded to fp32.
    return (5 * u + kFp32Roundoff) * held +
           shares_.after.at(rule_of(values_).position_of(slot)).share * change + flushes;
  }

 private:
  void fill(TileEstimates& tile) const override {
    const TileInputs& in = tile.inputs;
    const double u = roundoff_.rounding;
    const auto set = [](Estimates& estimates, size_t i, double value, double bound) {
      estimates.value[i] = value;
      estimates.bound[i] = bound;
      estimates.peak[i] = 0;  // a value that may overflow on the way has no bound
    };
    RoundedMath math = math_;
    for (size_t i = 0; i < in.grad.size(); ++i) {
      const double p = in.weight[i];
      math.before = in.moments_at(i);
      ValueRange update = formula_(math, math.gradient(step_.gradient, in.grad[i], p));
      for (size_t k = 0; k < math.after.size(); ++k)
        set(tile.moments[k], i, math.after[k].value, math.after[k].error());
      if (step_.compensated) {
        const double owed = step_.compensation(p, math.before);
        update = math.difference(update, {owed, owed, owed});
      }
      const double next = p - (update.value + step_.decay * p);
      const double error = update.error() + 4 * roundoff_.underflow;
      // A decoupled decay may first join the update, and share its last roundings.
      const double of_update = error + (step_.decay > 0 ? 2 * u * update.largest() : 0);
      set(tile.weight, i, next,
          of_update + roundoff_.of_decay(step_.decay) * std::fabs(p) +
              update.subtractions * u * (std::fabs(next) + error));
      if (step_.compensated)
        set(tile.moments.at(*step_.compensated), i, next,
            error + 3 * u * update.largest() + of_compensated_weight() * std::fabs(p));
    }
  }

  // What |p| adds to the error of the weight plus its compensation. The decay is rounded into the
  // weight and not compensated, so it may be lost whole. The compensation, at most u |p|, has three
  // roundings, and the recorder adds it to the weight in fp32.
  double of_compensated_weight() const {
    const double u = roundoff_.rounding;
    return std::min(u, step_.decay) + 3 * u * u + 4 * kFp32Roundoff;
  }

  // Whether a step under other settings would leave one of element i's bounds.
  bool differs(const ExactStep& other, const TileEstimates& tile, size_t i) const {
    const auto [weight, math] = other.of(tile.inputs, i);
    const auto leaves = [&](const Estimates& estimates, double value) {
      return std::isfinite(estimates.bound[i]) &&
             !(std::fabs(value - estimates.value[i]) <= estimates.bound[i]);
    };
    const RuleSpec& rule = rule_of(values_);
    for (size_t k = 0; k < rule.slots.size(); ++k) {
      if (rule.keeps(rule.slots[k], values_) && leaves(tile.moments.at(k), math.after.at(k)))
        return true;
    }
    return leaves(tile.weight, weight);
  }

  Hyperparameters values_;
  Roundoff roundoff_;
  reference::WeightStep step_;
  RoundedMath math_;
  FormulaMakers::Made<RoundedMath> formula_;
  ExactStep exact_;
  ExactStep without_eps_;
  ExactStep without_decay_;
  RoundedMath shares_;  // its new moments have the moments' shares
  ValueRange update_shares_;
};

}  // namespace

std::unique_ptr<StepBound> make_formula_bound(FormulaMakers makers, const reference::Update& update,
                                              const Roundoff& roundoff) {
  return std::make_unique<FormulaBound>(makers, update, roundoff);
}

}  // namespace optbench::verify
