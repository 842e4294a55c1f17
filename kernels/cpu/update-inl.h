// The fused step over a range of one tensor. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_UPDATE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_UPDATE_INL_H
#undef OPTBENCH_KERNELS_CPU_UPDATE_INL_H
#else
#define OPTBENCH_KERNELS_CPU_UPDATE_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cstring>
#include <utility>

#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/tiles-inl.h"
#include "kernels/cpu/window.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

// After the three states.
inline constexpr int kParamArray = kExpAvgSq + 1;
inline constexpr int kGradArray = kExpAvgSq + 2;
inline constexpr int kArrayCount = kExpAvgSq + 3;

struct Arrays {
  void* of[kArrayCount];
  int64_t length;  // whole pairs
  bool streams_param;
};

HWY_INLINE Pair load_weight(const Formats& f, const Arrays& w, int64_t at) {
  if (f.master == Codec::remainder) return load_split(w.of[kParamArray], w.of[kWeight], at);
  return f.master == Codec::none ? load(f.param, w.of[kParamArray], at)
                                 : load(f.master, w.of[kWeight], at);
}

HWY_INLINE Pair tamed(Pair x) { return HWY_UNLIKELY(may_hold_nan(x)) ? with_one_nan(x) : x; }

HWY_INLINE Pair load_in_order(bool alternates, Codec codec, const void* codes, int64_t at) {
  return alternates ? load_alternate(codes, at) : load(codec, codes, at);
}

HWY_INLINE void store_in_order(bool alternates, Codec codec, Pair x, void* codes, int64_t at) {
  alternates ? store_alternate(x, codes, at) : store_tame(codec, x, codes, at);
}

// Unscaled formats that round to nearest, from memory to memory through registers.
template <int kVariant>
HWY_NOINLINE void update_directly(const Arrays& arrays, const Rule& rule) {
  const Formats f = hot_formats(kVariant);
  // Copies that no store can alias, so that their fields stay in registers.
  const Arrays w = arrays;
  const Rule c = rule;
  void* const master = w.of[kWeight];
  const auto weight_at = [&](int64_t at) OPTBENCH_LAMBDA { return load_weight(f, w, at); };
  const bool alternates =
      f.grad == Codec::bf16 && f.exp_avg == Codec::bf16 && f.exp_avg_sq == Codec::bf16;

  const auto start = [&](int64_t at) OPTBENCH_LAMBDA {
    Pair g = load_in_order(alternates, f.grad, w.of[kGradArray], at);
    if (c.scales) g = times(g, c.grad_scale);
    if (HWY_UNLIKELY(c.coupled))
      g = with_one_nan(with_decay(c, g, alternates ? to_alternate(weight_at(at)) : weight_at(at)));
    Moments x{load_in_order(alternates, f.exp_avg, w.of[kExpAvg], at), g, g};
    if (is_adam(f)) x.v = load_in_order(alternates, f.exp_avg_sq, w.of[kExpAvgSq], at);
    const Quotient quotient = advance_moments(f, c, g, x);
    // A NaN that came from bf16 operands, or is new, has no low bits to carry.
    if (f.exp_avg == Codec::bf16 && !alternates && HWY_UNLIKELY(may_hold_nan(plus(x.m, x.v))))
      x = {with_one_nan(x.m), with_one_nan(x.v), g};
    store_in_order(alternates, f.exp_avg, x.m, w.of[kExpAvg], at);
    if (is_adam(f)) store_in_order(alternates, f.exp_avg_sq, x.v, w.of[kExpAvgSq], at);
    return quotient;
  };
  const auto cast = [&](int64_t at) OPTBENCH_LAMBDA {
    store_tame(f.param, tamed(weight_at(at)), w.of[kParamArray], at, w.streams_param);
  };
  // A fourth stage.
  const int64_t cast_lag = f.master == Codec::fp32 ? lesser(2 * pair_lanes(), w.length) : 0;
  const auto finish = [&](int64_t at, Pair direction) OPTBENCH_LAMBDA {
    const Pair p = descend(f, c, weight_at(at), alternates ? from_alternate(direction) : direction);
    if (f.master == Codec::remainder) return store_split(tamed(p), w.of[kParamArray], master, at);
    if (f.master == Codec::none) return store_nearest(f.param, p, w.of[kParamArray], at);
    store_tame(f.master, p, master, at);
    if (HWY_LIKELY(at >= cast_lag)) cast(at - cast_lag);
  };
  run_in_stages(f, c, w.length, start, finish);
  for (int64_t at = w.length - cast_lag; at < w.length; at += pair_lanes()) cast(at);
}

inline void update_in_tiles(const UpdateRange& range, const TensorMaxima& maxima) {
  const Window body = whole_units(range, pair_lanes());
  update_by_tiles(body, maxima);
  if (body.streams_param) hwy::FlushStream();
  if (body.length == range.end - range.begin) return;
  PaddedTail tail(range, body, pair_lanes());
  update_by_tiles(tail.window(), maxima);
  tail.write_back();
}

// With its formats known, it sets itself up in a fraction of the time, which small tensors notice.
template <int kVariant>
void update_variant(const UpdateRange& range, const TensorMaxima& maxima) {
  if constexpr (kVariant >= kGeneral || hot_formats(kVariant).scaling != Scaling::none) {
    update_in_tiles(range, maxima);
  } else {
    constexpr Formats kFormats = hot_formats(kVariant);
    static constexpr int kBytes[] = {code_bytes(kFormats.master), code_bytes(kFormats.exp_avg),
                                     code_bytes(kFormats.exp_avg_sq), code_bytes(kFormats.param),
                                     code_bytes(kFormats.grad)};
    const TensorWork& tensor = *range.tensor;
    const void* const starts[] = {tensor.state[kWeight].codes, tensor.state[kExpAvg].codes,
                                  tensor.state[kExpAvgSq].codes, tensor.param, range.grad};
    const auto place = [&](int array, int64_t at) OPTBENCH_LAMBDA {
      return static_cast<std::byte*>(const_cast<void*>(starts[array])) + at * kBytes[array];
    };
    Rule rule;
    spread(*range.coefficients, range.grad_scale * range.coefficients->sign, rule);
    Arrays arrays{{}, (range.end - range.begin) & -pair_lanes(), may_stream(range)};
    for (int array = 0; array < kArrayCount; ++array) arrays.of[array] = place(array, range.begin);
    update_directly<kVariant>(arrays, rule);
    if (arrays.streams_param) hwy::FlushStream();

    const int64_t tail = range.begin + arrays.length;
    if (tail == range.end) return;
    const auto bytes_of = [&](int array) {
      return static_cast<size_t>((range.end - tail) * kBytes[array]);
    };
    HWY_ALIGN float padded[kArrayCount][2 * kMaxLanes];
    arrays = {{}, pair_lanes(), false};
    for (int array = 0; array < kArrayCount; ++array) {
      store_tame(Codec::fp32, {floats(0), floats(0)}, arrays.of[array] = padded[array], 0);
      if (kBytes[array] > 0) std::memcpy(padded[array], place(array, tail), bytes_of(array));
    }
    update_directly<kVariant>(arrays, rule);
    for (int array = 0; array < kGradArray; ++array) {
      if (kBytes[array] > 0) std::memcpy(place(array, tail), padded[array], bytes_of(array));
    }
  }
}

template <int... kVariants>
auto update_kernel(int variant, std::integer_sequence<int, kVariants...> /*all*/) {
  static constexpr void (*kKernels[])(const UpdateRange&,
                                      const TensorMaxima&) = {&update_variant<kVariants>...};
  return kKernels[variant];
}

inline void update(const UpdateRange& range, const TensorMaxima& maxima) {
  update_kernel(range.variant, std::make_integer_sequence<int, kVariantCount>())(range, maxima);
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
