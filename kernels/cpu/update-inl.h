// The fused step over a range of one tensor. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_UPDATE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_UPDATE_INL_H
#undef OPTBENCH_KERNELS_CPU_UPDATE_INL_H
#else
#define OPTBENCH_KERNELS_CPU_UPDATE_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <utility>

#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/tiles-inl.h"
#include "kernels/cpu/window.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

// Unscaled formats that round to nearest, from memory to memory through registers.
HWY_INLINE void update_directly(const Window& w, const Formats& f) {
  Rule c;
  spread(w.coefficients, w.grad_scale, c);
  void* const master = w.state[kWeight].codes;
  const auto weight_at = [&](int64_t at) OPTBENCH_LAMBDA {
    if (f.master == Codec::remainder) return load_split(w.param, master, at);
    return f.master == Codec::none ? load(f.param, w.param, at) : load(f.master, master, at);
  };
  const bool alternates =
      f.grad == Codec::bf16 && f.exp_avg == Codec::bf16 && f.exp_avg_sq == Codec::bf16;
  const auto read = [&](Codec codec, const void* codes, int64_t at) OPTBENCH_LAMBDA {
    return alternates ? load_alternate(codes, at) : load(codec, codes, at);
  };
  const auto write = [&](Codec codec, Pair x, void* codes, int64_t at) OPTBENCH_LAMBDA {
    alternates ? store_alternate(x, codes, at) : store_tame(codec, x, codes, at);
  };

  const auto start = [&](int64_t at) OPTBENCH_LAMBDA {
    Pair g = read(f.grad, w.grad, at);
    if (c.scales) g = times(g, c.grad_scale);
    if (HWY_UNLIKELY(c.coupled))
      g = with_one_nan(with_decay(c, g, alternates ? to_alternate(weight_at(at)) : weight_at(at)));
    Moments x{read(f.exp_avg, w.state[kExpAvg].codes, at), g, g};
    if (is_adam(f)) x.v = read(f.exp_avg_sq, w.state[kExpAvgSq].codes, at);
    const Quotient quotient = advance_moments(f, c, g, x);
    // A NaN that came from bf16 operands, or is new, has no low bits to carry.
    if (f.exp_avg == Codec::bf16 && !alternates && HWY_UNLIKELY(may_hold_nan(plus(x.m, x.v))))
      x = {with_one_nan(x.m), with_one_nan(x.v), g};
    write(f.exp_avg, x.m, w.state[kExpAvg].codes, at);
    if (is_adam(f)) write(f.exp_avg_sq, x.v, w.state[kExpAvgSq].codes, at);
    return quotient;
  };
  const auto cast = [&](int64_t at) OPTBENCH_LAMBDA {
    Pair p = weight_at(at);
    if (HWY_UNLIKELY(may_hold_nan(p))) p = with_one_nan(p);
    store_tame(f.param, p, w.param, at, w.streams_param);
  };
  // A fourth stage.
  const int64_t cast_lag = f.master == Codec::fp32 ? lesser(2 * pair_lanes(), w.length) : 0;
  const auto finish = [&](int64_t at, Pair direction) OPTBENCH_LAMBDA {
    const Pair p = descend(f, c, weight_at(at), alternates ? from_alternate(direction) : direction);
    if (f.master == Codec::remainder)
      return store_split(HWY_UNLIKELY(may_hold_nan(p)) ? with_one_nan(p) : p, w.param, master, at);
    if (f.master == Codec::none) return store_nearest(f.param, p, w.param, at);
    store_tame(f.master, p, master, at);
    if (HWY_LIKELY(at >= cast_lag)) cast(at - cast_lag);
  };
  run_in_stages(f, c, w.length, start, finish);
  for (int64_t at = w.length - cast_lag; at < w.length; at += pair_lanes()) cast(at);
}

template <int kVariant>
HWY_NOINLINE void update_window(const Window& window, const TensorMaxima& maxima) {
  if constexpr (kVariant >= kGeneral || hot_formats(kVariant).scaling != Scaling::none) {
    update_by_tiles(window, maxima);
  } else {
    // A copy that no store can alias, so that its fields stay in registers.
    const Window w = window;
    update_directly(w, hot_formats(kVariant));
  }
}

template <int... kVariants>
auto update_kernel(int variant, std::integer_sequence<int, kVariants...> /*all*/) {
  static constexpr void (*kKernels[])(const Window&,
                                      const TensorMaxima&) = {&update_window<kVariants>...};
  return kKernels[variant];
}

inline void update(const UpdateRange& range, const TensorMaxima& maxima) {
  const auto kernel =
      update_kernel(range.variant, std::make_integer_sequence<int, kVariantCount>());
  const Window body = whole_units(range, pair_lanes());
  kernel(body, maxima);
  if (body.streams_param) hwy::FlushStream();
  if (body.length < range.end - range.begin) {
    PaddedTail tail(range, body, pair_lanes());
    kernel(tail.window(), maxima);
    tail.write_back();
  }
}

inline void measure(const UpdateRange& range, TensorMaxima& maxima) {
  const Window body = whole_units(range, pair_lanes());
  measure_by_tiles(body, maxima);
  if (body.length < range.end - range.begin)
    measure_by_tiles(PaddedTail(range, body, pair_lanes()).window(), maxima);
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
