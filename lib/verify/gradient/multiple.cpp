#include "lib/verify/gradient/multiple.h"

#include <cmath>

#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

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

double relative_bound(const GivenGradient& gradient, const Making& making) {
  double unit = 0;
  for (const DType dtype : dtypes_of(gradient, making)) unit = std::max(unit, unit_roundoff(dtype));
  return making.slack * std::expm1(static_cast<double>(gradient.sum->roundings) * unit);
}

std::vector<ProbeEquation> equations_of(const GivenGradient& gradient, const Making& making) {
  const subject::LedgerEntry& entry = *gradient.entry;
  const size_t probes = std::min({gradient.sum->probes, entry.kept.size(),
                                  (entry.grad.empty() ? entry.kept : entry.grad).size()});
  const double gamma = relative_bound(gradient, making);
  double underflow = 0;
  for (const DType dtype : dtypes_of(gradient, making))
    underflow = std::max(underflow, underflow_of(dtype));
  underflow *= static_cast<double>(gradient.sum->roundings);

  std::vector<ProbeEquation> equations(probes);
  for (const PassTerm& term : gradient.sum->terms) {
    const double weight = term.share * (making.weight ? making.weight(term) : 1);
    for (size_t probe = 0; probe < probes && weight != 0; ++probe) {
      const double value = weight * (*term.values)[probe];
      equations[probe].sum += value;
      equations[probe].error += gamma * std::fabs(value);
    }
  }
  for (size_t probe = 0; probe < probes; ++probe) {
    ProbeEquation& equation = equations[probe];
    const double added = making.added ? making.added(gradient, probe) : 0;
    // A tensor with no gradient is not updated, which is as if its gradient were zero.
    const double given = entry.grad.empty() ? 0 * entry.kept[probe] : entry.grad[probe];
    // A term that is divided by the ranks before it is summed underflows that much sooner.
    equation = {probe, given / entry.clipped_by, equation.sum + added,
                equation.error + gamma * std::fabs(added) +
                    underflow * static_cast<double>(gradient.sum->ranks),
                underflow / entry.clipped_by};
  }
  std::erase_if(equations, [&](const ProbeEquation& equation) {
    return !std::isfinite(equation.given + equation.sum + equation.error + equation.absolute) ||
           (making.skips_zeros && equation.given == 0);
  });
  return equations;
}

Multiples multiples_of(const GivenGradient& gradient, const Making& making) {
  Multiples multiples;
  for (const ProbeEquation& at : equations_of(gradient, making)) {
    const bool is_clamped =
        !gradient.entry->grad.empty() && std::fabs(gradient.entry->grad[at.probe]) >= making.clamp;
    if (!is_clamped || at.given < 0)
      require_at_most(at.sum - at.error, at.given + at.absolute, multiples);
    if (!is_clamped || at.given > 0)
      require_at_most(-at.sum - at.error, at.absolute - at.given, multiples);
  }
  return multiples;
}

}  // namespace optbench::verify
