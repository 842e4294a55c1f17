// kernels/update_rule.h on vectors. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_RULE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_RULE_INL_H
#undef OPTBENCH_KERNELS_CPU_RULE_INL_H
#else
#define OPTBENCH_KERNELS_CPU_RULE_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/cpu/pairs-inl.h"
#include "kernels/update_rule.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

// Coefficients, a lane each. Left to itself, the compiler would broadcast some in every iteration.
struct Rule {
  // GCC compiles an implicit one for the base target, where NEON's vectors cannot be made.
  Rule() {}  // NOLINT(modernize-use-equals-default)

  Floats grad_scale, l2, old_m, new_m, old_v, new_v, root_correction, eps, step_size, decay;
  bool scales, coupled, nesterov, is_first;
};

inline HWY_NOINLINE void spread(const Coefficients& c, float grad_scale, Rule& rule) {
  rule.grad_scale = floats(grad_scale);
  rule.l2 = floats(c.l2);
  rule.old_m = floats(c.old_m);
  rule.new_m = floats(c.new_m);
  rule.old_v = floats(c.old_v);
  rule.new_v = floats(c.new_v);
  rule.root_correction = floats(c.root_correction);
  rule.eps = floats(c.eps);
  rule.step_size = floats(c.step_size);
  rule.decay = floats(c.decay);
  rule.scales = grad_scale != 1;
  rule.coupled = c.coupled;
  rule.nesterov = c.nesterov;
  rule.is_first = c.step == 1;
}

// The moments are new, and unrounded.
struct Moments {
  Pair m;
  Pair v;
  Pair v_max;
};

// What is left of an update once its moments are known. SGD has no root.
struct Quotient {
  Pair numerator;
  Pair root;
};

HWY_INLINE Pair with_decay(const Rule& c, Pair g, Pair p) { return plus(g, times(p, c.l2)); }

// `g` is scaled and signed, and has any coupled decay. Moments that the formats lack are left
// alone.
HWY_INLINE Quotient advance_moments(const Formats& f, const Rule& c, Pair g, Moments& x) {
  if (f.exp_avg == Codec::none) return {g, g};
  const Pair average = plus(times(x.m, c.old_m), times(g, c.new_m));
  if (!is_adam(f)) {
    x.m = c.is_first ? g : average;
    return {c.nesterov ? plus(g, times(x.m, c.old_m)) : x.m, g};
  }
  x.m = average;
  const Pair square{hn::Mul(g.low, g.low), hn::Mul(g.high, g.high)};
  x.v = plus(times(x.v, c.old_v), times(square, c.new_v));
  if (f.amsgrad) {
    const auto larger = [](Floats v, Floats most) OPTBENCH_LAMBDA {
      return hn::IfThenElse(hn::Or(hn::Gt(v, most), hn::IsNaN(v)), v, most);
    };
    x.v_max = {larger(x.v.low, x.v_max.low), larger(x.v.high, x.v_max.high)};
  }
  const Pair under_root = f.amsgrad ? x.v_max : x.v;
  return {x.m, {hn::Sqrt(under_root.low), hn::Sqrt(under_root.high)}};
}

HWY_INLINE Pair direction_of(const Formats& f, const Rule& c, const Quotient& q) {
  if (!is_adam(f)) return q.numerator;
  const Pair d = plus(times(q.root, c.root_correction), {c.eps, c.eps});
  return {hn::Div(q.numerator.low, d.low), hn::Div(q.numerator.high, d.high)};
}

HWY_INLINE Pair descend(const Formats& f, const Rule& c, Pair p, Pair direction) {
  Pair change = times(direction, c.step_size);
  if (is_adam(f)) change = plus(change, times(p, c.decay));
  return {hn::Sub(p.low, change.low), hn::Sub(p.high, change.high)};
}

// One pair's root and division take some 70 cycles end to end, and what waits for them fills the
// processor's queues. So three pairs are under way, a stage apart: start(at) gives a Quotient, and
// finish(at, direction) moves the weight.
template <class Start, class Finish>
HWY_INLINE void run_in_stages(const Formats& f, const Rule& c, int64_t length, Start start,
                              Finish finish) {
  const Pair ones{floats(1), floats(1)};
  Quotient quotient{ones, ones};
  Pair direction = ones;
  const int64_t lag = 2 * pair_lanes();
  for (int64_t at = 0; at < length + lag; at += pair_lanes()) {
    if (HWY_LIKELY(at >= lag)) finish(at - lag, direction);
    direction = direction_of(f, c, quotient);
    if (HWY_LIKELY(at < length)) quotient = start(at);
  }
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
