// A rule that has no kernel is written once, as a formula over a `Math`, which supplies its numbers
// and its operations. ExactMath gives the reference, verify's RoundedMath the step bound, and its
// MistakenMath the diagnosis.
//
// A formula is made from a Math, the settings and the count t. Its operator() takes one element's
// gradient, scaled and with any coupled decay. It renews the moments through the Math, and gives
// the update, which is what the weight loses beside a decoupled decay.
//
// A Math has two kinds of number. A Scalar is computed once a step, with the usual operators. A
// Value belongs to one element, and is computed only by the Math's own functions.
#pragma once

#include <optional>

#include "lib/reference/update_rules.h"

namespace optbench::reference {

// What happens to the gradient before a formula, and to the weight after it.
struct WeightStep {
  explicit WeightStep(const Update& update)
      : gradient(update, !rule_of(update.values).is_decoupled(update.values) &&
                             update.values.weight_decay != 0),
        decay(gradient.coupled > 0 ? 0 : update.values.lr * update.values.weight_decay) {
    const RuleSpec& rule = rule_of(update.values);
    for (const SlotSpec& moment : rule.slots) {
      if (moment.slot == Slot::compensated_weight && rule.keeps(moment, update.values))
        compensated = rule.position_of(moment.slot);
    }
  }

  // What Kahan summation owes the weight. A state that does not exist yet reads as zero.
  template <class Real>
  double compensation(double p, const PerMoment<Real>& old) const {
    return compensated && old.at(*compensated) != 0 ? old.at(*compensated) - p : 0;
  }

  GradientRule<double> gradient;
  double decay;  // the share of the weight that a decoupled decay takes
  // Under Kahan summation, the position of the moment that is the weight plus its compensation.
  std::optional<size_t> compensated;
};

class ExactMath {
 public:
  using Scalar = double;
  using Value = double;

  explicit ExactMath(const Hyperparameters& values) : betas_{values.beta1, values.beta2} {}

  static Scalar setting(double value) { return value; }
  // A Scalar that a program computes with at most that many roundings.
  static Scalar after_roundings(double value, int /*count*/) { return value; }
  static Scalar at_least(Scalar x, double least) { return x < least ? least : x; }
  static Scalar root(Scalar x) { return std::sqrt(x); }
  static double exact(double x) { return x; }
  // 1 - beta^t, for beta1 or beta2.
  Scalar correction(size_t beta, int64_t t) const {
    return 1 - integer_power(betas_.at(beta - 1), t);
  }

  // Moments are numbered as in the rule's spec.
  Value old(size_t k) const { return before.at(k); }
  // Stores a new moment, and gives the value that the rest of the formula takes for it.
  Value keep(size_t k, Value value) {
    after.at(k) = value;
    return taken.at(k).value_or(value);
  }
  // Keeps beta times the old moment plus 1 - beta times the term.
  Value average(size_t k, double beta, Value term) {
    return keep(k, beta * old(k) + (1 - beta) * term);
  }

  static Value sum(Value a, Value b) { return a + b; }
  // A sum of two updates, which a program may subtract from the weight one after the other.
  static Value in_turn(Value a, Value b) { return a + b; }
  static Value difference(Value a, Value b) { return a - b; }
  static Value product(Value a, Value b) { return a * b; }
  static Value plus(Value x, double constant) { return x + constant; }
  static Value times(Scalar factor, Value x) { return factor * x; }
  static Value quotient(Scalar factor, Value numerator, Value denominator) {
    return factor * (numerator / denominator);
  }
  static Value magnitude(Value x) { return std::fabs(x); }
  // A NaN on either side wins.
  static Value larger(Value a, Value b) { return a >= b || std::isnan(a) ? a : b; }
  // A variance that rounding has made negative counts as zero.
  static Value root_plus_eps(Value x, Scalar factor, double eps) {
    return std::sqrt(at_least(x, 0)) * factor + eps;
  }
  static Value root_with_eps(Value x, double eps) { return std::sqrt(x + eps); }
  static Value either(Scalar margin, Value if_positive, Value otherwise) {
    return margin > 0 ? if_positive : otherwise;
  }

  PerMoment<double> before = {};
  PerMoment<double> after = {};
  // What the formula takes in place of a new moment, such as its value as it was stored.
  PerMoment<std::optional<double>> taken = {};

 private:
  std::array<double, 2> betas_;
};

// The new weight of one element. `math` has its old moments, and gets the new ones.
template <class Formula>
double advance(const Formula& formula, const WeightStep& step, ExactMath& math, double grad,
               double p) {
  const double update = formula(math, step.gradient(grad, p)) - step.compensation(p, math.before);
  const double next = p - (update + step.decay * p);
  return step.compensated ? math.after.at(*step.compensated) = next : next;
}

// With no kernel, no order of fp32 operations is the rule's own. Each result is rounded once.
template <template <class> class Formula>
struct RuleFrom {
  static void apply(const Update& update, std::span<const float> grad, float* p,
                    const PerMoment<float*>& moments) {
    ExactMath math(update.values);
    const Formula<ExactMath> formula(math, update.values, update.t);
    const WeightStep step(update);
    for (size_t i = 0; i < grad.size(); ++i) {
      for (size_t k = 0; k < moments.size(); ++k)
        math.before[k] = moments[k] == nullptr ? 0 : moments[k][i];
      p[i] = static_cast<float>(advance(formula, step, math, grad[i], p[i]));
      for (size_t k = 0; k < moments.size(); ++k) {
        if (moments[k] != nullptr) moments[k][i] = static_cast<float>(math.after[k]);
      }
    }
  }
};

}  // namespace optbench::reference
