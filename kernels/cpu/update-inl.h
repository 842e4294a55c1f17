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
  int64_t index;  // of the first element in the logical tensor; this and `key` give the draws
  uint64_t key[kStateCount];
};

HWY_INLINE Pair load_weight(const Formats& f, const Arrays& w, int64_t at) {
  if (is_split(f.master)) return load_split(f.master, w.of[kParamArray], w.of[kWeight], at);
  return f.master == Codec::none ? load(f.param, w.of[kParamArray], at)
                                 : load(f.master, w.of[kWeight], at);
}

HWY_INLINE Pair load_in_order(bool alternates, Codec codec, const void* codes, int64_t at) {
  return alternates ? load_alternate(codes, at) : load(codec, codes, at);
}

// Stores `x`, whose NaNs must have no low bits. Stochastic rounding takes the next of `draws`.
HWY_INLINE void store_in_order(const Formats& f, bool alternates, Codec codec, Pair x, Draws& draws,
                               void* codes, int64_t at) {
  if (!f.stochastic || codec == Codec::fp32) {
    alternates ? store_alternate(x, codes, at) : store_nearest_canonical(codec, x, codes, at);
  } else if (alternates) {
    const Words both = draws.next();
    store_alternate_halves(hn::Add(as_words(x.low), hn::And(both, words(0xFFFF))),
                           hn::Add(as_words(x.high), hn::ShiftRight<16>(both)), codes, at);
  } else {
    HWY_ALIGN uint16_t drawn[2 * kMaxLanes];
    draws.store_next(drawn);
    store_stochastic(codec, x, drawn, codes, at);
  }
}

// The processor's own prefetcher falls behind on this many streams.
template <int kVariant>
HWY_INLINE void prefetch_inputs(const Arrays& w, int64_t at) {
  static constexpr Formats f = variant_at(kVariant).formats;
  constexpr int64_t kElementsAhead = 192;
  for (int array = 0; array < kArrayCount; ++array) {
    if (array != kParamArray || !is_whole_master(f.master))
      prefetch(w.of[array], array_bytes(f, array), at + kElementsAhead, pair_lanes());
  }
}

// Loads, advances and stores the moments of one pair.
template <int kVariant>
HWY_INLINE Quotient advance_stored(const Arrays& w, const Constants& c, bool alternates, Pair g,
                                   Draws* draws, int64_t at) {
  static constexpr Formats f = variant_at(kVariant).formats;
  constexpr int kMoments = moment_count(f);
  Pair m[kMostMoments] = {};
  for (int k = 0; k < kMoments; ++k)
    m[k] = load_in_order(alternates, f.moment[k], w.of[kFirstMoment + k], at);
  const Quotient quotient = Kernel<f.rule>::template advance<kMoments>(c, g, m);
  // A NaN that came from bf16 operands, or is new, has no low bits to carry.
  for (int k = 0, state = kFirstMoment; k < kMoments; ++k, ++state) {
    const Pair x = f.moment[k] == Codec::bf16 && !alternates ? tamed(m[k]) : m[k];
    store_in_order(f, alternates, f.moment[k], x, draws[state], w.of[state], at);
  }
  return quotient;
}

// Unscaled formats, from memory to memory through registers.
template <int kVariant>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): its stages share registers
HWY_NOINLINE void update_directly(const Arrays& arrays, const Constants& constants) {
  static constexpr Formats f = variant_at(kVariant).formats;
  // Copies that no store can alias, so that their fields stay in registers.
  const Arrays w = arrays;
  const Constants c = constants;
  void* const master = w.of[kWeight];
  void* const param = w.of[kParamArray];
  constexpr bool kAlternates = f.grad == Codec::bf16 && bf16_moments(f) == moment_count(f);
  constexpr bool kWeightAlternates =
      kAlternates && f.master == Codec::none && f.param == Codec::bf16;
  const auto weight_at = [&](int64_t at) OPTBENCH_LAMBDA {
    return kWeightAlternates ? load_alternate(param, at) : load_weight(f, w, at);
  };
  Draws draws[kStateCount];
  for (int state = 0; f.stochastic && state < kStateCount; ++state)
    draws[state] = Draws(w.key[state], w.index);

  const auto start = [&](int64_t at) OPTBENCH_LAMBDA {
    prefetch_inputs<kVariant>(w, at);
    Pair g = load_in_order(kAlternates, f.grad, w.of[kGradArray], at);
    if (c.scales) g = c.grad_scale * g;
    if (HWY_UNLIKELY(c.coupled)) {
      const Pair p = weight_at(at);
      g = with_one_nan(g + c.l2 * (kAlternates == kWeightAlternates ? p : to_alternate(p)));
    }
    return advance_stored<kVariant>(w, c, kAlternates, g, draws, at);
  };
  const auto cast = [&](int64_t at) OPTBENCH_LAMBDA {
    store_nearest(f.param, weight_at(at), param, at, w.streams_param);
  };
  // The cast is one more stage, two pairs behind.
  const int64_t cast_lag = f.master == Codec::fp32 ? lesser(2 * pair_lanes(), w.length) : 0;
  const auto finish = [&](int64_t at, Pair direction) OPTBENCH_LAMBDA {
    if (kAlternates != kWeightAlternates) direction = from_alternate(direction);
    const Pair p = Kernel<f.rule>::descend(c, weight_at(at), direction);
    if (is_split(f.master)) return store_split(f.master, tamed(p), param, master, at);
    if (f.master == Codec::none) {
      const bool may_carry = f.param == Codec::bf16 && !kWeightAlternates;
      return store_in_order(f, kWeightAlternates, f.param, may_carry ? tamed(p) : p, draws[kWeight],
                            param, at);
    }
    store_nearest_canonical(f.master, p, master, at);
    if (HWY_LIKELY(at >= cast_lag)) cast(at - cast_lag);
  };
  run_in_stages<f.rule>(c, w.length, start, finish);
  for (int64_t at = w.length - cast_lag; at < w.length; at += pair_lanes()) cast(at);
}

inline void update_in_tiles(const UpdateRange& range, const TensorMaxima& maxima,
                            const TileSteps& steps) {
  const Window body = whole_units(range, pair_lanes());
  update_by_tiles(body, maxima, steps);
  if (body.streams_param) hwy::FlushStream();
  if (body.length == range.end - range.begin) return;
  PaddedTail tail(range, body, pair_lanes());
  update_by_tiles(tail.window(), maxima, steps);
  tail.write_back();
}

// Whether update_directly can take these formats.
constexpr bool is_direct(const Formats& f) {
  return f.scaling == Scaling::none && f.param != Codec::none;
}

// Whether one Draws for each state serves the whole range.
HWY_INLINE bool has_one_counter(const UpdateRange& range) {
  const LogicalIndex place = locate(range.tensor->logical, range.begin);
  return place.index % 2 == 0 &&
         range.end - range.begin <= lesser(place.contiguous, reach_of_counter(place.index));
}

// With its formats known, it sets itself up in a fraction of the time, which small tensors notice.
template <int kVariant>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): most branches are constant
void update_variant(const UpdateRange& range, const TensorMaxima& maxima) {
  static constexpr Variant kKnown = variant_at(kVariant);
  static constexpr TileSteps kSteps = tile_steps<kKnown.formats.rule, kKnown.moments, true>();
  if constexpr (!kKnown.is_hot || !is_direct(kKnown.formats)) {
    update_in_tiles(range, maxima, kSteps);
  } else {
    if (kKnown.formats.stochastic && !has_one_counter(range))
      return update_in_tiles(range, maxima, kSteps);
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
    Arrays arrays{{}, (range.end - range.begin) & -pair_lanes(), may_stream(range), 0, {}};
    if (kKnown.formats.stochastic) {
      const Coefficients& c = *range.coefficients;
      arrays.index = locate(tensor.logical, range.begin).index;
      for (int state = 0; state < kStateCount; ++state)
        arrays.key[state] = rounding_key(c.seed, state, tensor.id, c.step);
    }
    for (int array = 0; array < kArrayCount; ++array) arrays.of[array] = place(array, range.begin);
    update_directly<kVariant>(arrays, constants);
    if (arrays.streams_param) hwy::FlushStream();

    const int64_t tail = range.begin + arrays.length;
    if (tail == range.end) return;
    const auto bytes_of = [&](int array) {
      return static_cast<size_t>((range.end - tail) * array_bytes(kKnown.formats, array));
    };
    HWY_ALIGN float padded[kArrayCount][2 * kMaxLanes];
    arrays.index += arrays.length;
    arrays.length = pair_lanes();
    arrays.streams_param = false;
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
  const TileSteps steps = moves ? tile_steps<kKnown.formats.rule, kKnown.moments, true>()
                                : tile_steps<kKnown.formats.rule, kKnown.moments, false>();
  const Window body = whole_units(range, pair_lanes());
  measure_by_tiles(body, maxima, moves, steps);
  if (body.length < range.end - range.begin)
    measure_by_tiles(PaddedTail(range, body, pair_lanes()).window(), maxima, moves, steps);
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
