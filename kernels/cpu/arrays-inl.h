// Whole-array conversions and the sum of squares. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_ARRAYS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_ARRAYS_INL_H
#undef OPTBENCH_KERNELS_CPU_ARRAYS_INL_H
#else
#define OPTBENCH_KERNELS_CPU_ARRAYS_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/cpu/fp8-inl.h"
#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

HWY_INLINE uint32_t code_at(Codec codec, const void* codes, int64_t at) {
  if (codec == Codec::fp32) return bits_of(static_cast<const float*>(codes)[at]);
  if (codec == Codec::scaled_fp8) return static_cast<const uint8_t*>(codes)[at];
  return static_cast<const uint16_t*>(codes)[at];
}

// These two take whole pairs, up to a tile. Each `span` elements have the next of `scales`, if
// there are any.
inline HWY_NOINLINE void widen_spans(Codec codec, const void* codes, int64_t count,
                                     const float* scales, int64_t span, float* values) {
#ifdef OPTBENCH_HARDWARE_FP16
  if (codec == Codec::scaled_fp8 && have_headroom(scales, count, span))
    return widen_through_fp16(codes, count, scales, span, values);
#endif
  with_codec(codec, [=](auto known) OPTBENCH_LAMBDA {
    if (scales == nullptr || known == Codec::fp32 || known == Codec::bf16) {
      for (int64_t at = 0; at < count; at += pair_lanes())
        store_tame(Codec::fp32, load(known, codes, at), values, at);
      return;
    }
    const float* next = scales;
    for (int64_t at = 0; at < count;) {
      const Floats scale = floats(*next++);
      for (const int64_t end = at + span; at < end; at += pair_lanes())
        store_tame(Codec::fp32, times(load(known, codes, at), scale), values, at);
    }
  });
}

// With `drawn`, the rounding is stochastic.
inline HWY_NOINLINE void narrow_spans(Codec codec, const float* values, int64_t count,
                                      const float* scales, int64_t span, const uint32_t* drawn,
                                      void* codes) {
#ifdef OPTBENCH_HARDWARE_FP16
  if (codec == Codec::scaled_fp8 && drawn == nullptr && have_headroom(scales, count, span))
    return narrow_through_fp16(values, count, scales, span, codes);
#endif
  with_codec(codec, [=](auto known) OPTBENCH_LAMBDA {
    const float* next = scales;
    for (int64_t at = 0; at < count;) {
      const Floats scale = floats(scales == nullptr ? 1 : *next++);
      const auto scaled = [&]() OPTBENCH_LAMBDA {
        const Pair x = load(Codec::fp32, values, at);
        return known == Codec::fp32 || known == Codec::bf16 ? x : times(x, scale);
      };
      const int64_t end = at + span;
      if (drawn != nullptr && known != Codec::fp32) {
        for (; at < end; at += pair_lanes())
          store_stochastic(known, scaled(), drawn + at, codes, at);
      }
      for (; at < end; at += pair_lanes()) store_nearest(known, scaled(), codes, at);
    }
  });
}

inline void widen(Codec codec, const void* codes, int64_t count, float scale, float* values) {
  int64_t at = 0;
  while (const int64_t length = lesser(kTileLength, (count - at) & -pair_lanes())) {
    widen_spans(codec, static_cast<const std::byte*>(codes) + at * code_bytes(codec), length,
                is_scaled(codec) ? &scale : nullptr, length, values + at);
    at += length;
  }
  for (; at < count; ++at) values[at] = decode(codec, code_at(codec, codes, at)) * scale;
}

inline void narrow(Codec codec, const float* values, int64_t count, float scale, void* codes) {
  int64_t at = 0;
  while (const int64_t length = lesser(kTileLength, (count - at) & -pair_lanes())) {
    narrow_spans(codec, values + at, length, is_scaled(codec) ? &scale : nullptr, length, nullptr,
                 static_cast<std::byte*>(codes) + at * code_bytes(codec));
    at += length;
  }
  for (; at < count; ++at) {
    const uint32_t code = encode_nearest(codec, values[at] * scale);
    if (codec == Codec::fp32) {
      static_cast<float*>(codes)[at] = float_of(code);
    } else if (codec == Codec::scaled_fp8) {
      static_cast<uint8_t*>(codes)[at] = static_cast<uint8_t>(code);
    } else {
      static_cast<uint16_t*>(codes)[at] = static_cast<uint16_t>(code);
    }
  }
}

// All bits set, which is -1.
HWY_INLINE Words ones_where_zero(Floats value) {
  return as_words(hn::VecFromMask(FloatTag(), hn::Eq(value, floats(0))));
}

// The square of an fp32 value is exact in double, so a fused multiply-add changes nothing.
template <Codec kCodec>
GradientSums sum_squares_of(const void* codes, int64_t count) {
  int64_t at = 0;
  double sum = 0;
  size_t zeros = 0;
#if HWY_TARGET != HWY_SCALAR && HWY_HAVE_FLOAT64
  const hn::Half<FloatTag> half;
  const hn::Rebind<double, decltype(half)> wide;
  auto sum0 = hn::Zero(wide);
  auto sum1 = hn::Zero(wide);
  auto sum2 = hn::Zero(wide);
  auto sum3 = hn::Zero(wide);
  Words counts = words(0);
  for (; at + pair_lanes() <= count; at += pair_lanes()) {
    const auto [first, second] =
        kCodec == Codec::bf16 ? load_alternate(codes, at) : load(kCodec, codes, at);
    counts = hn::Sub(counts, hn::Add(ones_where_zero(first), ones_where_zero(second)));
    const auto x0 = hn::PromoteTo(wide, hn::LowerHalf(half, first));
    const auto x1 = hn::PromoteTo(wide, hn::UpperHalf(half, first));
    const auto x2 = hn::PromoteTo(wide, hn::LowerHalf(half, second));
    const auto x3 = hn::PromoteTo(wide, hn::UpperHalf(half, second));
    sum0 = hn::MulAdd(x0, x0, sum0);
    sum1 = hn::MulAdd(x1, x1, sum1);
    sum2 = hn::MulAdd(x2, x2, sum2);
    sum3 = hn::MulAdd(x3, x3, sum3);
  }
  zeros = hn::GetLane(hn::SumOfLanes(WordTag(), counts));
  sum = hn::GetLane(hn::SumOfLanes(wide, hn::Add(hn::Add(sum0, sum1), hn::Add(sum2, sum3))));
#endif
  for (; at < count; ++at) {
    const double value = decode(kCodec, code_at(kCodec, codes, at));
    sum += value * value;
    zeros += value == 0 ? 1 : 0;
  }
  return {sum, static_cast<int64_t>(zeros)};
}

inline GradientSums sum_squares(Codec codec, const void* codes, int64_t count) {
  if (codec == Codec::fp32) return sum_squares_of<Codec::fp32>(codes, count);
  if (codec == Codec::bf16) return sum_squares_of<Codec::bf16>(codes, count);
  return sum_squares_of<Codec::fp16>(codes, count);
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
