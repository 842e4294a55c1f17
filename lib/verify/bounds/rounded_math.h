// The Math of lib/reference/formula.h whose numbers are ranges: each holds every result that honest
// roundings can give. An operation allows for all the usual ways to order it, so a formula that is
// run on these numbers derives its own step bound.
#pragma once

#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {

// A program may compute a step's scalars in fp32, as PyTorch does under `capturable`.
struct ScalarRange {
  // A literal in a formula is exact.
  ScalarRange(double exact) : value(exact), low(exact), high(exact) {}  // NOLINT(*-explicit-*)
  ScalarRange(double exact, double least, double most) : value(exact), low(least), high(most) {}

  double value;
  double low;
  double high;
};

ScalarRange operator+(const ScalarRange& a, const ScalarRange& b);
ScalarRange operator-(const ScalarRange& a, const ScalarRange& b);
ScalarRange operator*(const ScalarRange& a, const ScalarRange& b);
ScalarRange operator/(const ScalarRange& a, const ScalarRange& b);

struct ValueRange {
  double value = 0;
  double low = 0;
  double high = 0;
  // The error is also within this share of the value's size, whatever the inputs are. A size is the
  // value with no terms cancelling, and the recorder sums the sizes over blocks (formula_sums.py).
  double share = 0;
  bool is_bounded = true;  // false after a possible overflow, or a possible division by zero
  int subtractions = 1;    // of an update: in how many parts the weight may lose it

  double largest() const { return std::max(std::fabs(low), std::fabs(high)); }
  double error() const {
    if (!is_bounded) return kInfinity;
    return std::max(high - value, value - low);
  }
};

// ExactMath says what each function computes.
class RoundedMath {
 public:
  using Scalar = ScalarRange;
  using Value = ValueRange;

  RoundedMath(const Hyperparameters& values, const Roundoff& roundoff);

  static Scalar setting(double value);
  static Scalar after_roundings(double value, int count);
  static Scalar at_least(const Scalar& x, double least);
  static Scalar root(const Scalar& x);
  static double exact(const Scalar& x) { return x.value; }
  static double exact(const Value& x) { return x.value; }
  Scalar correction(size_t beta, int64_t t) const;

  Value old(size_t k) const { return {before.at(k), before.at(k), before.at(k)}; }
  Value keep(size_t k, const Value& value) { return after.at(k) = value; }
  Value average(size_t k, double beta, const Value& term);

  Value sum(const Value& a, const Value& b) const;
  Value in_turn(const Value& a, const Value& b) const;
  Value difference(const Value& a, const Value& b) const;
  Value product(const Value& a, const Value& b) const;
  Value plus(const Value& x, double constant) const;
  Value times(const Scalar& factor, const Value& x) const;
  Value quotient(const Scalar& factor, const Value& numerator, const Value& denominator) const;
  static Value magnitude(const Value& x);
  static Value larger(const Value& a, const Value& b);
  Value root_plus_eps(const Value& x, const Scalar& factor, double eps) const;
  Value root_with_eps(const Value& x, double eps) const;
  static Value either(const Scalar& margin, const Value& if_positive, const Value& otherwise);

  Value gradient(const reference::GradientRule<double>& rule, double grad, double p) const;

  PerMoment<double> before = {};
  PerMoment<Value> after = {};

 private:
  // Widens the range by a relative and an absolute error.
  Value widened(Value x, double relative, double absolute) const;
  Value root_of(const Value& x) const;

  Roundoff roundoff_;
  double u_;     // one operation's relative error
  double tiny_;  // and its absolute error
  double max_;   // the largest finite result
  std::array<double, 2> betas_;
};

}  // namespace optbench::verify
