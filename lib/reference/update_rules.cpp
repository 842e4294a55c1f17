#include "lib/reference/update_rules.h"

#include "lib/core/host/vectorised.h"

namespace optbench::reference {
namespace {

template <bool kAmsgrad>
void apply_adam(const Adam<float>& adam, std::span<const float> grad, float* __restrict p,
                float* __restrict m, float* __restrict v, float* __restrict v_max) {
  for (size_t i = 0; i < grad.size(); ++i) {
    const Adam<float>::Result next = adam(grad[i], p[i], m[i], v[i], kAmsgrad ? v_max[i] : 0);
    p[i] = next.p;
    m[i] = next.m;
    v[i] = next.v;
    if constexpr (kAmsgrad) v_max[i] = next.v_used;
  }
}

OPTBENCH_VECTORISED void apply_rule(const Adam<float> adam, std::span<const float> grad, float* p,
                                    float* m, float* v, float* v_max) {
  if (v_max == nullptr) return apply_adam<false>(adam, grad, p, m, v, v_max);
  apply_adam<true>(adam, grad, p, m, v, v_max);
}

OPTBENCH_VECTORISED void apply_rule(const Sgd<float> sgd, std::span<const float> grad,
                                    float* __restrict p, float* __restrict buffer) {
  for (size_t i = 0; i < grad.size(); ++i) {
    const Sgd<float>::Result next = sgd(grad[i], p[i], buffer == nullptr ? 0 : buffer[i]);
    p[i] = next.p;
    if (buffer != nullptr) buffer[i] = next.buffer;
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

void apply(const Update& update, std::span<const float> grad, std::span<float> weights,
           const PerSlot<std::span<float>>& moments) {
  const auto data = [&](Slot slot) {
    return moments[slot].empty() ? nullptr : moments[slot].data();
  };
  if (update.values.algorithm == Algorithm::sgd) {
    apply_rule(Sgd<float>(update), grad, weights.data(), data(Slot::momentum_buffer));
  } else {
    apply_rule(Adam<float>(update), grad, weights.data(), data(Slot::exp_avg),
               data(Slot::exp_avg_sq), data(Slot::max_exp_avg_sq));
  }
}

}  // namespace optbench::reference
