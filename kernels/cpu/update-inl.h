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

// These follow the states in Arrays::of.
inline constexpr int kParamArray = kStateCount;
inline constexpr int kGradArray = kStateCount + 1;
inline constexpr int kArrayCount = kStateCount + 2;

constexpr int array_bytes(const Formats& f, int array) {
  if (array < kStateCount) return code_bytes(state_codec(f, array));
  return code_bytes(array == kParamArray ? f.param : f.grad);
}

constexpr int bf16_moments(const Formats& f) {
  int count = 0;
  for (const Codec codec : f.moment) count += codec == Codec::bf16 ? 1 : 0;
  return count;
}

struct Arrays {
  void* of[kArrayCount];
  int64_t length;  // whole pairs
  bool streams_param;
};

HWY_INLINE Pair load_weight(const Formats& f, const Arrays& w, int64_t at) {
  if (is_split(f.master)) return load_split(f.master, w.of[kParamArray], w.of[kWeight], at);
  return f.master == Codec::none ? load(f.param, w.of[kParamArray], at)
                                 : load(f.master, w.of[kWeight], at);
}

HWY_INLINE Pair tamed(Pair x) { return HWY_UNLIKELY(may_hold_nan(x)) ? with_one_nan(x) : x; }

HWY_INLINE Pair load_in_order(bool alternates, Codec codec, const void* codes, int64_t at) {
  return alternates ? load_alternate(codes, at) : load(codec, codes, at);
}

HWY_INLINE void store_in_order(bool alternates, Codec codec, Pair x, void* codes, int64_t at) {
  alternates ? store_alternate(x, codes, at) : store_nearest_canonical(codec, x, codes, at);
}

// Loads, advances and stores the moments of one pair.
template <int kVariant>
HWY_INLINE Quotient advance_stored(const Arrays& w, const Constants& c, bool alternates, Pair g,
                                   int64_t at) {
  static constexpr Formats f = variant_at(kVariant).formats;
  constexpr int kMoments = moment_count(f);
  Pair m[kMostMoments];
  for (int k = 0; k < kMoments; ++k)
    m[k] = load_in_order(alternates, f.moment[k], w.of[kFirstMoment + k], at);
  const Quotient quotient = Kernel<f.rule>::template advance<kMoments>(c, g, m);
  // A NaN that came from bf16 operands, or is new, has no low bits to carry.
  if (bf16_moments(f) > 0 && !alternates) {
    Pair sum = m[0];
    for (int k = 1; k < kMoments; ++k) sum = sum + m[k];
    if (HWY_UNLIKELY(may_hold_nan(sum))) {
      for (int k = 0; k < kMoments; ++k) m[k] = with_one_nan(m[k]);
    }
  }
  for (int k = 0; k < kMoments; ++k)
    store_in_order(alternates, f.moment[k], m[k], w.of[kFirstMoment + k], at);
  return quotient;
}

// Unscaled formats that round to nearest, from memory to memory through registers.
template <int kVariant>
HWY_NOINLINE void update_directly(const Arrays& arrays, const Constants& constants) {
  static constexpr Formats f = variant_at(kVariant).formats;
  // Copies that no store can alias, so that their fields stay in registers.
  const Arrays w = arrays;
  const Constants c = constants;
  void* const master = w.of[kWeight];
  const auto weight_at = [&](int64_t at) OPTBENCH_LAMBDA { return load_weight(f, w, at); };
  const bool alternates = f.grad == Codec::bf16 && bf16_moments(f) == moment_count(f);

  const auto start = [&](int64_t at) OPTBENCH_LAMBDA {
    Pair g = load_in_order(alternates, f.grad, w.of[kGradArray], at);
    if (c.scales) g = c.grad_scale * g;
    if (HWY_UNLIKELY(c.coupled))
      g = with_one_nan(g + c.l2 * (alternates ? to_alternate(weight_at(at)) : weight_at(at)));
    return advance_stored<kVariant>(w, c, alternates, g, at);
  };
  const auto cast = [&](int64_t at) OPTBENCH_LAMBDA {
    store_nearest_canonical(f.param, tamed(weight_at(at)), w.of[kParamArray], at, w.streams_param);
  };
  // A fourth stage.
  const int64_t cast_lag = f.master == Codec::fp32 ? lesser(2 * pair_lanes(), w.length) : 0;
  const auto finish = [&](int64_t at, Pair direction) OPTBENCH_LAMBDA {
    const Pair p = Kernel<f.rule>::descend(c, weight_at(at),
                                           alternates ? from_alternate(direction) : direction);
    if (is_split(f.master)) return store_split(f.master, tamed(p), w.of[kParamArray], master, at);
    if (f.master == Codec::none) return store_nearest(f.param, p, w.of[kParamArray], at);
    store_nearest_canonical(f.master, p, master, at);
    if (HWY_LIKELY(at >= cast_lag)) cast(at - cast_lag);
  };
  run_in_stages<f.rule>(c, w.length, start, finish);
  for (int64_t at = w.length - cast_lag; at < w.length; at += pair_lanes()) cast(at);
}

inline void update_in_tiles(const UpdateRange& range, const TensorMaxima& maxima, TileStep step) {
  const Window body = whole_units(range, pair_lanes());
  update_by_tiles(body, maxima, step);
  if (body.streams_param) hwy::FlushStream();
  if (body.length == range.end - range.begin) return;
  PaddedTail tail(range, body, pair_lanes());
  update_by_tiles(tail.window(), maxima, step);
  tail.write_back();
}

// With its formats known, it sets itself up in a fraction of the time, which small tensors notice.
template <int kVariant>
void update_variant(const UpdateRange& range, const TensorMaxima& maxima) {
  static constexpr Variant kKnown = variant_at(kVariant);
  if constexpr (!kKnown.is_hot || kKnown.formats.scaling != Scaling::none ||
                kKnown.formats.stochastic) {
    update_in_tiles(range, maxima, &advance_and_cast<kKnown.formats.rule, kKnown.moments>);
  } else {
    const TensorWork& tensor = *range.tensor;
    const void* starts[kArrayCount];
    for (int state = 0; state < kStateCount; ++state) starts[state] = tensor.state[state].codes;
    starts[kParamArray] = tensor.param;
    starts[kGradArray] = range.grad;
    const auto place = [&](int array, int64_t at) OPTBENCH_LAMBDA {
      return static_cast<std::byte*>(const_cast<void*>(starts[array])) +
             at * array_bytes(kKnown.formats, array);
    };
    Constants constants;
    spread(*range.coefficients, range.grad_scale * range.coefficients->sign, constants);
    Arrays arrays{{}, (range.end - range.begin) & -pair_lanes(), may_stream(range)};
    for (int array = 0; array < kArrayCount; ++array) arrays.of[array] = place(array, range.begin);
    update_directly<kVariant>(arrays, constants);
    if (arrays.streams_param) hwy::FlushStream();

    const int64_t tail = range.begin + arrays.length;
    if (tail == range.end) return;
    const auto bytes_of = [&](int array) {
      return static_cast<size_t>((range.end - tail) * array_bytes(kKnown.formats, array));
    };
    HWY_ALIGN float padded[kArrayCount][2 * kMaxLanes];
    arrays = {{}, pair_lanes(), false};
    for (int array = 0; array < kArrayCount; ++array) {
      store_nearest_canonical(Codec::fp32, {floats(0), floats(0)}, arrays.of[array] = padded[array],
                              0);
      if (bytes_of(array) > 0) std::memcpy(padded[array], place(array, tail), bytes_of(array));
    }
    update_directly<kVariant>(arrays, constants);
    for (int array = 0; array < kGradArray; ++array) {
      if (bytes_of(array) > 0) std::memcpy(place(array, tail), padded[array], bytes_of(array));
    }
  }
}

template <int kVariant>
void measure_variant(const UpdateRange& range, TensorMaxima& maxima) {
  static constexpr Variant kKnown = variant_at(kVariant);
  const bool moves = is_scaled(range.tensor->formats.master) || range.coefficients->coupled;
  const TileStep step = moves ? &advance<kKnown.formats.rule, kKnown.moments, true>
                              : &advance<kKnown.formats.rule, kKnown.moments, false>;
  const Window body = whole_units(range, pair_lanes());
  measure_by_tiles(body, maxima, moves, step);
  if (body.length < range.end - range.begin)
    measure_by_tiles(PaddedTail(range, body, pair_lanes()).window(), maxima, moves, step);
}

struct KernelPair {
  void (*measure)(const UpdateRange&, TensorMaxima&);
  void (*update)(const UpdateRange&, const TensorMaxima&);
};

template <int... kVariants>
const KernelPair& kernels_of(int variant, std::integer_sequence<int, kVariants...> /*all*/) {
  static constexpr KernelPair kPairs[] = {
      {&measure_variant<general_variant(kVariants)>, &update_variant<kVariants>}...};
  return kPairs[variant];
}

inline void update(const UpdateRange& range, const TensorMaxima& maxima) {
  kernels_of(range.variant, std::make_integer_sequence<int, kVariantCount>()).update(range, maxima);
}

inline void measure(const UpdateRange& range, TensorMaxima& maxima) {
  kernels_of(range.variant, std::make_integer_sequence<int, kVariantCount>())
      .measure(range, maxima);
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
