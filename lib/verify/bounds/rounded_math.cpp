#include "lib/verify/bounds/rounded_math.h"

#include <algorithm>

#include "lib/reference/formula.h"

namespace optbench::verify {
namespace {

using reference::ExactMath;

// Of a product of a numerator, a reciprocal and up to three scalars, in any order: each scalar and
// each result may be rounded, but the first two scalars' roundings are their own ranges'.
constexpr double kRoundingsInQuotient = 7;

ScalarRange in_fp32(double value, double low, double high, double roundings = 1) {
  const double u = roundings * kFp32Roundoff;
  return {value, low - u * std::fabs(low), high + u * std::fabs(high)};
}

// The least and the greatest product of two ranges.
template <class A, class B>
std::pair<double, double> ends_of_product(const A& a, const B& b) {
  return std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
}

double relative_error(const ScalarRange& x) {
  const double error = std::max(x.high - x.value, x.value - x.low);
  return error == 0 ? 0 : error / std::fabs(x.value);
}

double compounded_share(double a, double b) { return a + b + a * b; }

// Before its rounding.
ValueRange scaled_by(const ScalarRange& factor, const ValueRange& x) {
  const auto [low, high] = ends_of_product(factor, x);
  return {factor.value * x.value, low, high, compounded_share(x.share, relative_error(factor)),
          x.is_bounded && std::isfinite(factor.high - factor.low)};
}

}  // namespace

ScalarRange operator+(const ScalarRange& a, const ScalarRange& b) {
  return in_fp32(a.value + b.value, a.low + b.low, a.high + b.high);
}

ScalarRange operator-(const ScalarRange& a, const ScalarRange& b) {
  return in_fp32(a.value - b.value, a.low - b.high, a.high - b.low);
}

ScalarRange operator*(const ScalarRange& a, const ScalarRange& b) {
  if (!std::isfinite(a.high - a.low + b.high - b.low))
    return {a.value * b.value, -kInfinity, kInfinity};
  const auto [low, high] = ends_of_product(a, b);
  return in_fp32(a.value * b.value, low, high);
}

ScalarRange operator/(const ScalarRange& a, const ScalarRange& b) {
  if (!(b.low > 0 || b.high < 0)) return {a.value / b.value, -kInfinity, kInfinity};
  const ScalarRange ratio = a * in_fp32(1 / b.value, 1 / b.high, 1 / b.low);
  return {a.value / b.value, ratio.low, ratio.high};
}

RoundedMath::RoundedMath(const Hyperparameters& values, const Roundoff& roundoff)
    : roundoff_(roundoff),
      u_(roundoff.rounding),
      tiny_(roundoff.underflow),
      max_(traits(roundoff.dtype).max),
      betas_{values.beta1, values.beta2} {}

ScalarRange RoundedMath::setting(double value) {
  return {value, value - fp32_shift(value), value + fp32_shift(value)};
}

ScalarRange RoundedMath::after_roundings(double value, int count) {
  return in_fp32(value, value, value, count);
}

ScalarRange RoundedMath::at_least(const Scalar& x, double least) {
  return {std::max(x.value, least), std::max(x.low, least), std::max(x.high, least)};
}

ScalarRange RoundedMath::root(const Scalar& x) {
  return in_fp32(std::sqrt(x.value), std::sqrt(std::max(x.low, 0.0)), std::sqrt(x.high));
}

ScalarRange RoundedMath::correction(size_t beta, int64_t t) const {
  const double power = reference::integer_power(betas_.at(beta - 1), t);
  const double error = fp32_power_error(betas_.at(beta - 1), t);
  return 1 - Scalar(power, power - error, power + error);
}

ValueRange RoundedMath::widened(Value x, double relative, double absolute) const {
  x.low -= relative * std::fabs(x.low) + absolute;
  x.high += relative * std::fabs(x.high) + absolute;
  x.share = compounded_share(x.share, relative);
  x.is_bounded = x.is_bounded && x.low >= -max_ && x.high <= max_;
  return x;
}

ValueRange RoundedMath::gradient(const reference::GradientRule<double>& rule, double grad,
                                 double p) const {
  const double g = rule(grad, p);
  const double error = roundoff_.of_gradient(rule, grad, std::fabs(p), std::fabs(g));
  return widened({g, g, g, roundoff_.of_summed_gradient()}, 0, error);
}

ValueRange RoundedMath::average(size_t k, double beta, const Value& term) {
  const Roundoff::Average errors = roundoff_.of_average(beta);
  const double held = beta * before.at(k);
  const double w = 1 - beta;
  // As a lerp, it has the difference of the two, which may overflow.
  const bool is_bounded = term.is_bounded && std::fabs(before.at(k)) + term.largest() <= max_;
  const Value unrounded{
      held + w * term.value, held + w * term.low, held + w * term.high,
      std::max(errors.old_value, compounded_share(term.share, errors.new_value / w)), is_bounded};
  // In fp16, 1 - beta may be subnormal, and so may its product with one factor of a square.
  return keep(k, widened(unrounded, u_,
                         roundoff_.of_averaged(errors, w, before.at(k), term.largest(), 0, 0) +
                             tiny_ * term.largest()));
}

ValueRange RoundedMath::sum(const Value& a, const Value& b) const {
  return widened({a.value + b.value, a.low + b.low, a.high + b.high, std::max(a.share, b.share),
                  a.is_bounded && b.is_bounded},
                 u_, tiny_);
}

ValueRange RoundedMath::in_turn(const Value& a, const Value& b) const {
  // The weight between the two subtractions has only the first part, which the second may cancel.
  Value both = widened(sum(a, b), 0, u_ * std::max(a.largest(), b.largest()));
  both.share += u_;
  both.subtractions = a.subtractions + b.subtractions;
  return both;
}

ValueRange RoundedMath::difference(const Value& a, const Value& b) const {
  return sum(a, {-b.value, -b.high, -b.low, b.share, b.is_bounded});
}

ValueRange RoundedMath::product(const Value& a, const Value& b) const {
  const auto [low, high] = ends_of_product(a, b);
  return widened({a.value * b.value, low, high, compounded_share(a.share, b.share),
                  a.is_bounded && b.is_bounded},
                 u_, tiny_);
}

ValueRange RoundedMath::plus(const Value& x, double constant) const {
  // The constant goes through fp32 to the arithmetic's dtype. Rounding makes no sum negative.
  Value result = sum(x, widened({constant, constant, constant}, u_ + kFp32Roundoff, tiny_));
  if (x.low >= 0) result.low = std::max(result.low, 0.0);
  return result;
}

ValueRange RoundedMath::times(const Scalar& factor, const Value& x) const {
  // The factor may come in two parts, each of which is rounded, as is each product.
  return widened(scaled_by(factor, x), 4 * u_, tiny_ * (2 + x.largest() + std::fabs(factor.high)));
}

ValueRange RoundedMath::quotient(const Scalar& factor, const Value& numerator,
                                 const Value& denominator) const {
  const double value = ExactMath::quotient(factor.value, numerator.value, denominator.value);
  // 1 / (1 - e) is within 2 e of 1, while the denominator's relative error e is at most a half.
  const double share = compounded_share(numerator.share, 2 * denominator.share);
  const Scalar reciprocal(1 / denominator.value, 1 / denominator.high, 1 / denominator.low);
  const auto [low, high] = ends_of_product(numerator, reciprocal);
  const Value ratio{0, low, high, share,
                    numerator.is_bounded && denominator.is_bounded && denominator.low > 0};
  Value result = scaled_by(factor, widened(ratio, 0, 0));
  result.value = value;
  // The denominator may be divided by the factor first. If that overflows, the result is zero.
  if (denominator.high * (1 + 4 * u_) > max_ * std::fabs(factor.low)) {
    result.low = std::min(result.low, 0.0);
    result.high = std::max(result.high, 0.0);
  }
  // Whichever partial product underflows, the remaining factors multiply its error.
  const double underflows =
      (1 + std::fabs(factor.high)) * (1 + reciprocal.high) + numerator.largest();
  return widened(result, kRoundingsInQuotient * u_ + 2 * kFastMath, tiny_ * underflows);
}

ValueRange RoundedMath::magnitude(const Value& x) {
  return {std::fabs(x.value), std::max({x.low, -x.high, 0.0}), x.largest(), x.share, x.is_bounded};
}

ValueRange RoundedMath::larger(const Value& a, const Value& b) {
  return {ExactMath::larger(a.value, b.value), std::max(a.low, b.low), std::max(a.high, b.high),
          std::max(a.share, b.share), a.is_bounded && b.is_bounded};
}

ValueRange RoundedMath::root_of(const Value& x) const {
  const auto root = [](double end) { return std::sqrt(ExactMath::at_least(end, 0)); };
  return widened({root(x.value), root(x.low), root(x.high), x.share, x.is_bounded}, u_ + kFastMath,
                 0);
}

ValueRange RoundedMath::root_plus_eps(const Value& x, const Scalar& factor, double eps) const {
  Value root = root_of(x);
  if (factor.low != 1 || factor.high != 1) {
    // The factor's square may be applied before the root, where it can overflow.
    root.is_bounded = root.is_bounded && x.high * factor.high * factor.high * (1 + 2 * u_) <= max_;
    root = widened(scaled_by(factor, root), 3 * u_ + kFastMath, 0);
  }
  return plus(root, eps);
}

ValueRange RoundedMath::root_with_eps(const Value& x, double eps) const {
  return root_of(plus(x, eps));
}

ValueRange RoundedMath::either(const Scalar& margin, const Value& if_positive,
                               const Value& otherwise) {
  if (margin.low > 0) return if_positive;
  if (margin.high <= 0) return otherwise;
  // Rounding decides. The recorder's size is then that of both branches together.
  return {ExactMath::either(margin.value, if_positive.value, otherwise.value),
          std::min(if_positive.low, otherwise.low), std::max(if_positive.high, otherwise.high),
          1 + std::max(if_positive.share, otherwise.share),
          if_positive.is_bounded && otherwise.is_bounded};
}

}  // namespace optbench::verify
