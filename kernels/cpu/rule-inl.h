// The rules of kernels/rules, compiled for pairs of vectors. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_RULE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_RULE_INL_H
#undef OPTBENCH_KERNELS_CPU_RULE_INL_H
#else
#define OPTBENCH_KERNELS_CPU_RULE_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/cpu/pairs-inl.h"
#include "kernels/variants.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

// What kernels/update_rule.h describes, for vectors.
using Real = Pair;

// Coefficients, a lane each. Left to itself, the compiler would broadcast some in every iteration.
struct Constants {
  // GCC compiles an implicit one for the base target, where NEON's vectors cannot be made.
  Constants() {}  // NOLINT(modernize-use-equals-default)

  Floats grad_scale, l2, step_size, decay;
  Floats own[kOwnConstants];
  bool scales, coupled;
  bool flags[kOwnFlags];
};

inline HWY_NOINLINE void spread(const Coefficients& c, float grad_scale, Constants& constants) {
  constants.grad_scale = floats(grad_scale);
  constants.l2 = floats(c.l2);
  constants.step_size = floats(c.step_size);
  constants.decay = floats(c.decay);
  for (int i = 0; i < kOwnConstants; ++i) constants.own[i] = floats(c.own[i]);
  constants.scales = grad_scale != 1;
  constants.coupled = c.coupled;
  for (int i = 0; i < kOwnFlags; ++i) constants.flags[i] = c.flags[i];
}

HWY_INLINE Pair real(float x) { return {floats(x), floats(x)}; }
HWY_INLINE Pair operator*(Floats factor, Pair x) { return times(x, factor); }
HWY_INLINE Pair operator+(Pair a, Pair b) { return plus(a, b); }
HWY_INLINE Pair operator+(Pair a, Floats b) { return plus(a, {b, b}); }
HWY_INLINE Pair operator-(Pair a, Pair b) {
  return {hn::Sub(a.low, b.low), hn::Sub(a.high, b.high)};
}
HWY_INLINE Pair operator*(Pair a, Pair b) {
  return {hn::Mul(a.low, b.low), hn::Mul(a.high, b.high)};
}
HWY_INLINE Pair operator/(Pair a, Pair b) {
  return {hn::Div(a.low, b.low), hn::Div(a.high, b.high)};
}
HWY_INLINE Pair square_root(Pair x) { return {hn::Sqrt(x.low), hn::Sqrt(x.high)}; }

HWY_INLINE Pair if_greater(Pair a, Pair b, Pair then, Pair otherwise) {
  return {hn::IfThenElse(hn::Gt(a.low, b.low), then.low, otherwise.low),
          hn::IfThenElse(hn::Gt(a.high, b.high), then.high, otherwise.high)};
}

HWY_INLINE Pair if_nan(Pair x, Pair then, Pair otherwise) {
  return {hn::IfThenElse(hn::IsNaN(x.low), then.low, otherwise.low),
          hn::IfThenElse(hn::IsNaN(x.high), then.high, otherwise.high)};
}

struct Quotient {
  Real numerator;
  Real denominator;
};

template <Rule kRule>
struct Kernel;

#include "generated/kernel_rules.h"

// One pair's root and division take some 70 cycles end to end, and what waits for them fills the
// processor's queues. So four pairs are under way, a stage apart: start(at) gives a Quotient, then
// come the root and the division, and finish(at, direction) moves the weight.
template <Rule kRule, class Start, class Finish>
HWY_INLINE void run_in_stages(const Constants& c, int64_t length, Start start, Finish finish) {
  constexpr bool kTakesRoot = requires { Kernel<kRule>::kTakesRoot; };
  const Pair ones{floats(1), floats(1)};
  Quotient started{ones, ones};
  Quotient rooted = started;
  Pair direction = ones;
  const int64_t lag = (kTakesRoot ? 3 : 2) * pair_lanes();
  for (int64_t at = 0; at < length + lag; at += pair_lanes()) {
    if (HWY_LIKELY(at >= lag)) finish(at - lag, direction);
    direction = Kernel<kRule>::direction(c, kTakesRoot ? rooted : started);
    if (kTakesRoot) rooted = {started.numerator, square_root(started.denominator)};
    if (HWY_LIKELY(at < length)) started = start(at);
  }
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
