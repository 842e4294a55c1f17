// Loads and stores of two vectors at a time, which fill one vector with 16-bit codes. Highway
// includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_PAIRS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_PAIRS_INL_H
#undef OPTBENCH_KERNELS_CPU_PAIRS_INL_H
#else
#define OPTBENCH_KERNELS_CPU_PAIRS_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cstddef>
#include <type_traits>

#include "kernels/cpu/packing-inl.h"

// Highway's own conversions truncate bf16, and misround fp16 where F16C is missing.
#undef OPTBENCH_HARDWARE_FP16
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
#define OPTBENCH_HARDWARE_FP16
#endif

// A lambda inherits neither the instruction set nor the forced inlining of its enclosing function.
#undef OPTBENCH_LAMBDA
#define OPTBENCH_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

// The elements that one loop hands to the next: few enough to stay in the L1 cache.
inline constexpr int64_t kTileLength = int64_t{4} * kLargestBlock;

struct Pair {
  Floats low;
  Floats high;
};

HWY_INLINE int64_t pair_lanes() { return 2 * lanes(); }

// Asks memory for the `count` elements from `at` on. A prefetch past an array's end does no harm.
HWY_INLINE void prefetch(const void* array, int64_t element_bytes, int64_t at, int64_t count) {
  for (int64_t byte = 0; byte < count * element_bytes; byte += 64)
    hwy::Prefetch(static_cast<const std::byte*>(array) + (at * element_bytes + byte));
}

HWY_INLINE Pair times(Pair x, Floats factor) {
  return {hn::Mul(x.low, factor), hn::Mul(x.high, factor)};
}

HWY_INLINE Pair plus(Pair a, Pair b) { return {hn::Add(a.low, b.low), hn::Add(a.high, b.high)}; }

// True if `x` holds a NaN. It may also be true if a lane of `low` and of `high` are opposite
// infinities.
HWY_INLINE bool may_hold_nan(Pair x) {
#if HWY_TARGET == HWY_AVX2
  return _mm256_movemask_ps(_mm256_cmp_ps(x.low.raw, x.high.raw, _CMP_UNORD_Q)) != 0;
#else
  return !hn::AllFalse(FloatTag(), hn::IsNaN(hn::Add(x.low, x.high)));
#endif
}

HWY_INLINE Pair with_one_nan(Pair x) {
  return {as_floats(with_one_nan(x.low)), as_floats(with_one_nan(x.high))};
}

// with_one_nan, at less cost where there is none.
HWY_INLINE Pair tamed(Pair x) { return HWY_UNLIKELY(may_hold_nan(x)) ? with_one_nan(x) : x; }

// Turns a codec into a constant, so that the switch is taken once for a loop.
template <class Action>
HWY_INLINE void with_codec(Codec codec, Action action) {
  if (codec == Codec::fp32) return action(std::integral_constant<Codec, Codec::fp32>());
  if (codec == Codec::bf16) return action(std::integral_constant<Codec, Codec::bf16>());
  if (codec == Codec::scaled_fp8) return action(std::integral_constant<Codec, Codec::scaled_fp8>());
  action(std::integral_constant<Codec, Codec::fp16>());
}

#ifdef OPTBENCH_HARDWARE_FP16

using Fp16Tag = hn::Rebind<hwy::float16_t, FloatTag>;

HWY_INLINE Pair load_fp16(const void* codes, int64_t at) {
  const auto* first = static_cast<const hwy::float16_t*>(codes) + at;
  return {hn::PromoteTo(FloatTag(), hn::LoadU(Fp16Tag(), first)),
          hn::PromoteTo(FloatTag(), hn::LoadU(Fp16Tag(), first + lanes()))};
}

HWY_INLINE void store_fp16(Pair x, void* codes, int64_t at) {
  auto* first = static_cast<hwy::float16_t*>(codes) + at;
  hn::StoreU(hn::DemoteTo(Fp16Tag(), x.low), Fp16Tag(), first);
  hn::StoreU(hn::DemoteTo(Fp16Tag(), x.high), Fp16Tag(), first + lanes());
}

#else

HWY_INLINE Pair load_fp16(const void* codes, int64_t at) {
  return {decode_minifloat<Fp16>(load_codes<uint16_t>(codes, at)),
          decode_minifloat<Fp16>(load_codes<uint16_t>(codes, at + lanes()))};
}

HWY_INLINE void store_fp16(Pair x, void* codes, int64_t at) {
  store_codes<uint16_t>(nearest_minifloat<Fp16>(x.low), nearest_minifloat<Fp16>(x.high), codes, at);
}

#endif

// Decodes a Pair of codes from element `at` on, without applying any scale.
HWY_INLINE Pair load(Codec codec, const void* codes, int64_t at) {
  if (codec == Codec::fp32) {
    const float* first = static_cast<const float*>(codes) + at;
    return {hn::LoadU(FloatTag(), first), hn::LoadU(FloatTag(), first + lanes())};
  }
  if (codec == Codec::bf16) {
    return {as_floats(load_upper_halves(codes, at)),
            as_floats(load_upper_halves(codes, at + lanes()))};
  }
  if (codec != Codec::scaled_fp8) return load_fp16(codes, at);
  return {decode_minifloat<Fp8>(load_codes<uint8_t>(codes, at)),
          decode_minifloat<Fp8>(load_codes<uint8_t>(codes, at + lanes()))};
}

// In alternate order, `low` holds the even elements and `high` the odd ones. A 32-bit word holds
// one bf16 code of each, so loads and stores need no shuffle.
#if HWY_TARGET == HWY_SCALAR

HWY_INLINE Pair load_alternate(const void* codes, int64_t at) {
  return load(Codec::bf16, codes, at);
}
HWY_INLINE Pair to_alternate(Pair x) { return x; }
HWY_INLINE Pair from_alternate(Pair x) { return x; }

#else

HWY_INLINE Pair load_alternate(const void* codes, int64_t at) {
  const Words both =
      hn::BitCast(WordTag(), hn::LoadU(ShortTag(), static_cast<const uint16_t*>(codes) + at));
  return {as_floats(hn::ShiftLeft<16>(both)), as_floats(hn::And(both, words(0xFFFF0000)))};
}

HWY_INLINE Pair to_alternate(Pair x) {
  return {hn::ConcatEven(FloatTag(), x.high, x.low), hn::ConcatOdd(FloatTag(), x.high, x.low)};
}

HWY_INLINE Pair from_alternate(Pair x) {
  HWY_ALIGN float values[2 * kMaxLanes];
  hn::StoreInterleaved2(x.low, x.high, FloatTag(), values);
  return load(Codec::fp32, values, 0);
}

#endif

// A NaN must have zeros in its lower 16 bits, or rounding could carry into its sign.
HWY_INLINE void store_alternate(Pair x, void* codes, int64_t at) {
  store_alternate_halves(toward_nearest_bf16(as_words(x.low)),
                         toward_nearest_bf16(as_words(x.high)), codes, at);
}

// store_nearest for values whose NaNs, if the codec is bf16, have gone through with_one_nan.
HWY_INLINE void store_nearest_canonical(Codec codec, Pair x, void* codes, int64_t at,
                                        bool streams = false) {
  if (codec == Codec::fp32) {
    float* first = static_cast<float*>(codes) + at;
    hn::StoreU(x.low, FloatTag(), first);
    hn::StoreU(x.high, FloatTag(), first + lanes());
  } else if (codec == Codec::bf16) {
    store_upper_halves(toward_nearest_bf16(as_words(x.low)), toward_nearest_bf16(as_words(x.high)),
                       codes, at, streams);
  } else if (codec == Codec::scaled_fp8) {
    store_codes<uint8_t>(nearest_minifloat<Fp8>(x.low), nearest_minifloat<Fp8>(x.high), codes, at);
  } else {
    store_fp16(x, codes, at);
  }
}

HWY_INLINE void store_nearest(Codec codec, Pair x, void* codes, int64_t at, bool streams = false) {
  store_nearest_canonical(codec, codec == Codec::bf16 ? tamed(x) : x, codes, at, streams);
}

template <class Format>
HWY_INLINE void store_stochastic_minifloat(Pair x, Words low_draws, Words high_draws, void* codes,
                                           int64_t at) {
  Words low = toward_stochastic_minifloat<Format>(x.low, low_draws);
  Words high = toward_stochastic_minifloat<Format>(x.high, high_draws);
  if (HWY_UNLIKELY(may_hold_nan(x))) {
    const Words nan = words(Format::kNanCode << Format::kSignShift);
    low = hn::IfThenElse(hn::RebindMask(WordTag(), hn::IsNaN(x.low)), nan, low);
    high = hn::IfThenElse(hn::RebindMask(WordTag(), hn::IsNaN(x.high)), nan, high);
  }
  Format::kSignShift == 16 ? store_upper_halves(low, high, codes, at)
                           : store_top_bytes(low, high, codes, at);
}

// `codec` must not be fp32, which has nothing to round.
HWY_INLINE void store_stochastic(Codec codec, Pair x, const uint16_t* drawn, void* codes,
                                 int64_t at) {
  const Words low = load_codes<uint16_t>(drawn, 0);
  const Words high = load_codes<uint16_t>(drawn, lanes());
  if (codec == Codec::bf16) {
    x = tamed(x);
    store_upper_halves(hn::Add(as_words(x.low), low), hn::Add(as_words(x.high), high), codes, at);
  } else if (codec == Codec::scaled_fp8) {
    store_stochastic_minifloat<Fp8>(x, low, high, codes, at);
  } else {
    store_stochastic_minifloat<Fp16>(x, low, high, codes, at);
  }
}

HWY_INLINE Pair load_split(Codec codec, const void* params, const void* rests, int64_t at) {
  if (codec == Codec::kahan)
    return plus(load(Codec::bf16, params, at), load(Codec::bf16, rests, at));
  const auto join = [&](int64_t first) OPTBENCH_LAMBDA {
    const hn::Rebind<int16_t, FloatTag> tag;
    const auto remainder =
        hn::PromoteTo(IntTag(), hn::LoadU(tag, static_cast<const int16_t*>(rests) + first));
    return as_floats(hn::Add(load_upper_halves(params, first), hn::BitCast(WordTag(), remainder)));
  };
  return {join(at), join(at + lanes())};
}

// The upper halves of `rounded` are the parameter, and those of the result its compensation.
HWY_INLINE Words toward_compensation(Floats master, Words rounded) {
  const Floats param = as_floats(hn::And(rounded, words(0xFFFF0000)));
  return hn::IfThenElseZero(below(magnitude_bits(param), words(kInfinityBits)),
                            toward_nearest_bf16(as_words(hn::Sub(master, param))));
}

// NaNs in `master` must have gone through with_one_nan.
HWY_INLINE void store_split(Codec codec, Pair master, void* params, void* rests, int64_t at) {
  const Words low = as_words(master.low);
  const Words high = as_words(master.high);
  if (codec == Codec::kahan) {
    const Words low_param = toward_nearest_bf16(low);
    const Words high_param = toward_nearest_bf16(high);
    store_upper_halves(low_param, high_param, params, at);
    store_upper_halves(toward_compensation(master.low, low_param),
                       toward_compensation(master.high, high_param), rests, at);
    return;
  }
  store_upper_halves(hn::Add(low, words(0x8000)), hn::Add(high, words(0x8000)), params, at);
  store_codes<uint16_t>(low, high, rests, at);
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
