#include "lib/reference/update_rules.h"

#include "generated/reference_rules.h"
#include "lib/core/host/vectorised.h"

namespace optbench::reference {
namespace {

// The loop is vectorised only if it knows how many moments there are, so this tries each count.
template <size_t kCount = 0, class AnyRule>
void apply_to_each(const AnyRule rule, std::span<const float> grad, float* __restrict p,
                   const PerMoment<float*> moments) {
  if constexpr (kCount < OPTBENCH_MOST_MOMENTS) {
    if (moments[kCount] != nullptr) return apply_to_each<kCount + 1>(rule, grad, p, moments);
  }
  for (size_t i = 0; i < grad.size(); ++i) {
    PerMoment<float> old{};
    for (size_t k = 0; k != kCount; ++k) old[k] = moments[k][i];
    const auto next = rule(grad[i], p[i], old);
    p[i] = next.p;
    for (size_t k = 0; k != kCount; ++k) moments[k][i] = next.moments[k];
  }
}

template <class AnyRule>
void apply_rule(const Update& update, std::span<const float> grad, float* p,
                const PerMoment<float*>& moments) {
  if constexpr (requires { AnyRule::apply(update, grad, p, moments); }) {
    AnyRule::apply(update, grad, p, moments);
  } else {
    apply_to_each(AnyRule(update), grad, p, moments);
  }
}

OPTBENCH_VECTORISED void apply_any_rule(const Update& update, std::span<const float> grad, float* p,
                                        const PerMoment<float*>& moments) {
#define OPTBENCH_CASE(name) \
  case Algorithm::name:     \
    return apply_rule<Rule<Algorithm::name, float>>(update, grad, p, moments);
  switch (update.values.algorithm) { OPTBENCH_RULES(OPTBENCH_CASE) }
#undef OPTBENCH_CASE
}

template <class AnyRule>
TensorMeans measure_by_rule(const Update& update, std::span<const float> grad, const float* p,
                            const PerMoment<const float*>& moments) {
  if constexpr (requires { AnyRule::measure(update, grad, p, moments); }) {
    return AnyRule::measure(update, grad, p, moments);
  } else {
    return {};
  }
}

}  // namespace

double integer_power(double base, int64_t exponent) {
  double product = 1;
  for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1) {
    if ((bits & 1) != 0) product *= base;
    base *= base;
  }
  return product;
}

double real_power(double base, double exponent) {
  // No double above 1 stays finite at a higher power.
  const double size = std::min(std::fabs(exponent), 0x1p62);
  double product = integer_power(base, static_cast<int64_t>(size));
  double fraction = size - std::floor(size);
  while (fraction > 0 && base != 1) {
    base = std::sqrt(base);
    fraction *= 2;
    if (fraction < 1) continue;
    product *= base;
    fraction -= 1;
  }
  return exponent < 0 ? 1 / product : product;
}

TensorMeans measure(const Update& update, std::span<const float> grad,
                    std::span<const float> weights,
                    const PerSlot<std::span<const float>>& moments) {
  PerMoment<const float*> arrays{};
  const float** next = arrays.data();
  for (const SlotSpec& moment : rule_of(update.values).slots)
    *next++ = moments[moment.slot].empty() ? nullptr : moments[moment.slot].data();
#define OPTBENCH_MEASURE(name) &measure_by_rule<Rule<Algorithm::name, double>>,
  static constexpr std::array kMeasures{OPTBENCH_RULES(OPTBENCH_MEASURE)};
#undef OPTBENCH_MEASURE
  return kMeasures.at(static_cast<size_t>(update.values.algorithm))(update, grad, weights.data(),
                                                                    arrays);
}

void apply(const Update& update, std::span<const float> grad, std::span<float> weights,
           const PerSlot<std::span<float>>& moments) {
  PerMoment<float*> arrays{};
  float** next = arrays.data();
  for (const SlotSpec& moment : rule_of(update.values).slots)
    *next++ = moments[moment.slot].empty() ? nullptr : moments[moment.slot].data();
  apply_any_rule(update, grad, weights.data(), arrays);
}

}  // namespace optbench::reference
