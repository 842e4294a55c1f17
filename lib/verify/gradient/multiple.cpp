#include "lib/verify/gradient/multiple.h"

#include <cmath>
#include <utility>

#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

// The bound in multiple.h counts the roundings of one order of additions. A job that adds in
// another order, or reduces its running sum again at every pass, has more roundings at worst. But
// nearly all of them would have to go one way to reach the bound.
constexpr int64_t kRoundingsOfTerms = 4;
// A division by the ranks, a cast, unscaling and clipping; and the clipping's factor is measured on
// rounded values.
constexpr double kRoundingsOfSum = 5;

// Half the spacing of a format's subnormal values. A device may flush those of fp32 and bf16.
double underflow_of(DType dtype) {
  const FormatSpec& format = traits(dtype);
  return std::ldexp(1.0,
                    format.min_exponent - (dtype == DType::fp16 ? format.mantissa_bits + 1 : 0));
}

std::array<DType, 3> dtypes_of(const GivenGradient& gradient, const Making& making) {
  return {gradient.dtype, gradient.sum->dtype, making.dtype.value_or(DType::fp32)};
}

// Confines c so that c * slope <= limit.
void require_at_most(double slope, double limit, Multiples& multiples) {
  if (slope > 0) multiples.most = std::min(multiples.most, limit / slope);
  if (slope < 0) multiples.least = std::max(multiples.least, limit / slope);
  if (slope == 0 && limit < 0) multiples.most = -1;
}

}  // namespace

std::vector<ProbeEquation> equations_of(const GivenGradient& gradient, const Making& making) {
  const subject::LedgerEntry& entry = *gradient.entry;
  const size_t probes = std::min({gradient.sum->probes, entry.kept.size(),
                                  (entry.grad.empty() ? entry.kept : entry.grad).size()});
  const PassSum& sum = *gradient.sum;
  const auto of_terms = static_cast<double>(sum.ranks + sum.listings + kRoundingsOfTerms);
  const double roundings = of_terms + kRoundingsOfSum +
                           static_cast<double>(std::ssize(sum.terms)) /
                               static_cast<double>(std::max<int64_t>(sum.ranks, 1));
  double unit = 0;
  double underflow = 0;
  for (const DType dtype : dtypes_of(gradient, making)) {
    unit = std::max(unit, unit_roundoff(dtype));
    underflow = std::max(underflow, roundings * underflow_of(dtype));
  }
  // The results that are rounded carry the earlier roundings' errors.
  unit *= making.slack * std::exp(roundings * unit);

  std::vector<ProbeEquation> equations;
  for (size_t probe = 0; probe < probes; ++probe) {
    if (!std::isnan(entry.kept[probe])) equations.push_back({probe});
  }
  std::vector<double> running;
  for (int rank = -1; const PassTerm& term : sum.terms) {
    if (equations.empty()) break;
    if (std::exchange(rank, term.rank) != term.rank) running.assign(equations.size(), 0);
    const double weight = term.share * (making.weight ? making.weight(term) : 1);
    for (size_t index = 0; index < equations.size() && weight != 0; ++index) {
      ProbeEquation& at = equations[index];
      const double value = weight * (*term.values)[at.probe];
      running[index] += value;
      at.sum += value;
      at.error += std::fabs(running[index]) + of_terms * std::fabs(value);
    }
  }
  for (ProbeEquation& at : equations) {
    const size_t probe = at.probe;
    const double added = making.added ? making.added(gradient, probe) : 0;
    // A tensor with no gradient is not updated, which is as if its gradient were zero.
    const double given = entry.grad.empty() ? 0 * entry.kept[probe] : entry.grad[probe];
    const double sizes =
        at.error + kRoundingsOfSum * std::fabs(at.sum) + roundings * std::fabs(added);
    // A term that is divided by the ranks before it is summed underflows that much sooner.
    at = {probe, given / entry.clipped_by, at.sum + added,
          unit * sizes + underflow * static_cast<double>(sum.ranks), underflow / entry.clipped_by};
  }
  std::erase_if(equations, [&](const ProbeEquation& equation) {
    return !std::isfinite(equation.given + equation.sum + equation.error + equation.absolute) ||
           (making.skips_zeros && equation.given == 0);
  });
  return equations;
}

Multiples multiples_of(const GivenGradient& gradient, const Making& making) {
  Multiples multiples;
  const double clamp =
      std::min(making.clamp, gradient.entry->clamp * (1 - 2 * unit_roundoff(gradient.dtype)));
  for (const ProbeEquation& at : equations_of(gradient, making)) {
    const bool is_clamped =
        !gradient.entry->grad.empty() && std::fabs(gradient.entry->grad[at.probe]) >= clamp;
    if (!is_clamped || at.given < 0)
      require_at_most(at.sum - at.error, at.given + at.absolute, multiples);
    if (!is_clamped || at.given > 0)
      require_at_most(-at.sum - at.error, at.absolute - at.given, multiples);
  }
  return multiples;
}

}  // namespace optbench::verify
