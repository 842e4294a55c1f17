#include "lib/reference/adam.h"

#include "lib/core/vectorised.h"

namespace optbench::reference {
namespace {

OPTBENCH_VECTORISED void apply_to_all(const Adam<float> adam, std::span<const float> grad,
                                      float* __restrict p, float* __restrict m,
                                      float* __restrict v) {
  for (size_t i = 0; i < grad.size(); ++i) {
    const Adam<float>::Result next = adam(grad[i], p[i], m[i], v[i]);
    p[i] = next.p;
    m[i] = next.m;
    v[i] = next.v;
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

void apply(const Adam<float>& adam, std::span<const float> grad, std::span<float> p,
           std::span<float> m, std::span<float> v) {
  apply_to_all(adam, grad, p.data(), m.data(), v.data());
}

}  // namespace optbench::reference
