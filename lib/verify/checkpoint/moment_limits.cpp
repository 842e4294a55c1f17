#include "lib/verify/checkpoint/moment_limits.h"

#include <cfloat>
#include <cmath>

#include "lib/reference/rounding.h"
#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

// 1 + q + ... + q^(terms - 1).
double geometric_sum(double q, int64_t terms) {
  const auto n = static_cast<double>(terms);
  return q == 1 ? n : (1 - std::pow(q, n)) / (1 - q);
}

float least_scale_of(const SlotFormat& format) {
  return format.codebook ? static_cast<float>(format.codebook->least_scale) : 0;
}

}  // namespace

int cover_of(const SlotFormat& a, const SlotFormat& b) {
  if (a.scaled_per_tensor() || b.scaled_per_tensor()) return kPerTensor;
  return std::max(a.scaled ? a.block : 1, b.scaled ? b.block : 1);
}

// An update may flush each of its two terms, and a scale is never below the least normal number.
float underflow_floor(const SlotFormat& format, double beta) {
  const double least = FLT_MIN * (format.scaled ? traits(format.dtype).scaled_max : 1);
  return static_cast<float>(4 * least / std::max(1 - beta, 0x1p-24)) + least_scale_of(format);
}

// An eager update in the array's own dtype rounds three times, and stochastic rounding errs by as
// much as two of those. In fp32, beta is rounded too. A scale's largest value meets only fp32's
// roundings, for which 2^-16 is ample.
double error_of_update(DType grid, bool is_scaled) {
  if (is_scaled) return 0x1p-16;
  return (grid == DType::fp32 ? 4 : 3) * unit_roundoff(grid);
}

DType coarser(DType a, DType b) {
  return traits(a).mantissa_bits <= traits(b).mantissa_bits ? a : b;
}

std::vector<float> maxima_of(std::span<const float> values, int cover) {
  const size_t length = cover == kPerTensor ? values.size() : static_cast<size_t>(cover);
  std::vector<float> maxima;
  for (size_t at = 0; at < values.size(); at += length)
    maxima.push_back(reference::largest_finite_magnitude(
        values.subspan(at, std::min(length, values.size() - at))));
  return maxima;
}

int MomentPair::cover() const { return cover_of(first->format, second->format); }

// Plain fp16 loses every v below 6e-8. That does no harm only while eps outweighs its root.
float MomentPair::second_floor() const {
  const bool is_plain_fp16 = second->format.dtype == DType::fp16 && !second->format.scaled;
  return underflow_floor(second->format, beta2) + static_cast<float>(is_plain_fp16 ? eps * eps : 0);
}

float MomentPair::first_floor() const { return least_scale_of(first->format); }

// After t updates from zero, m is the sum of w1 b1^k g over the past gradients, and v is the sum of
// w2 b2^k g^2, with w = 1 - b. So by Cauchy-Schwarz, whatever the gradients were,
//
//   |m| / sqrt(v) <= w1 / sqrt(w2) * sqrt(1 + q^2 + ... + q^(2t - 2)),  where q = b1 / sqrt(b2).
//
// Each update's roundings may enlarge m and shrink v, which widens q. Under a scale the limit is on
// a block's maxima. Those may come from other elements at each step, so each term is bounded alone,
// by g^2 <= v / (w2 b2^k), and 1 + q + ... + q^(t - 1) takes the root's place. In the long run that
// gives 5.8 for betas of (0.9, 0.95), and 32 for (0.9, 0.999).
double MomentPair::ratio_limit(int64_t count, DType grid) const {
  const bool both_are_scaled = first->format.scaled && second->format.scaled;
  const double error = error_of_update(grid, both_are_scaled);
  const double q = beta1 * (1 + error) / std::sqrt(beta2 * (1 - error));
  const double sum =
      cover() == 1 ? std::sqrt(geometric_sum(q * q, count)) : geometric_sum(q, count);
  const auto n = static_cast<double>(count);
  const double debias =
      is_debiased ? std::sqrt(1 - std::pow(beta2, n)) / (1 - std::pow(beta1, n)) : 1;
  return weight1 * (1 + error) / std::sqrt((1 - beta2) * (1 - error)) * sum * debias *
         (1 + kOnePassThroughBf16);
}

std::optional<MomentPair> moment_pair(const subject::SavedTensor& tensor,
                                      const subject::SavedGroup& group) {
  const RuleSpec& rule = rule_of(group.values);
  const SlotSpec* first = rule.average(1);
  const SlotSpec* second = rule.average(2);
  if (first == nullptr || second == nullptr) return std::nullopt;
  MomentPair pair{tensor.find(first->slot), tensor.find(second->slot)};
  if (pair.first == nullptr || pair.second == nullptr ||
      pair.first->length() != pair.second->length())
    return std::nullopt;
  pair.has_fixed_beta1 = !group.largest_beta1;
  pair.beta1 = std::max(group.values[first->beta], group.largest_beta1.value_or(0));
  const bool sums = rule.field("grad_averaging") != nullptr && group.values["grad_averaging"] == 0;
  pair.weight1 = sums || !pair.has_fixed_beta1 ? 1 : 1 - pair.beta1;
  pair.beta2 = group.values[second->beta];
  pair.eps = rule.value_of("eps", group.values);
  pair.is_debiased = first->is_debiased;
  return pair.beta2 > 0 ? std::optional(pair) : std::nullopt;
}

}  // namespace optbench::verify
