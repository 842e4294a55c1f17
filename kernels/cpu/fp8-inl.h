// FP8 by way of the processor's fp16 conversions. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_FP8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_FP8_INL_H
#undef OPTBENCH_KERNELS_CPU_FP8_INL_H
#else
#define OPTBENCH_KERNELS_CPU_FP8_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/cpu/pairs-inl.h"

#ifdef OPTBENCH_HARDWARE_FP16
HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

// An E4M3 magnitude, shifted left by 7 bits, is the fp16 of its value / 256, subnormals included.
HWY_INLINE Shorts fp16_of(const void* codes, int64_t at) {
  const hn::Rebind<int8_t, ShortTag> bytes;
  const auto extended =
      hn::PromoteTo(SignedShortTag(), hn::LoadU(bytes, static_cast<const int8_t*>(codes) + at));
  const Shorts bits = hn::And(hn::ShiftLeft<7>(hn::BitCast(ShortTag(), extended)), shorts(0xBF80));
  // Only the NaN's magnitude carries into the top bit of the exponent.
  return hn::Or(bits, hn::And(hn::Add(bits, shorts(0x80)), shorts(0x4000)));
}

// Stores `x`, already divided by 256, as fp16. Rounding to odd at 6 fraction bits first makes that
// conversion exact wherever it matters, so the only rounding that counts is the one in fp8_of.
HWY_INLINE void store_toward_fp8(Pair x, uint16_t* halves) {
  const auto to_odd = [](Floats value) OPTBENCH_LAMBDA {
    const Words bits = as_words(value);
    const Words cut = words(0x1FFFF);
    return as_floats(hn::AndNot(cut, hn::Or(bits, hn::Add(hn::And(bits, cut), cut))));
  };
  store_fp16({to_odd(x.low), to_odd(x.high)}, halves, 0);
}

HWY_INLINE Shorts fp8_of(const uint16_t* halves) {
  const Shorts bits = hn::Load(ShortTag(), halves);
  const Shorts magnitude = hn::And(bits, shorts(0x7FFF));
  const Shorts increment = hn::Add(hn::And(hn::ShiftRight<7>(bits), shorts(1)), shorts(0x3F));
  const Shorts finite =
      hn::Min(hn::ShiftRight<7>(hn::Add(magnitude, increment)), shorts(Fp8::kOverflowCode));
  const auto is_nan =
      hn::Gt(hn::BitCast(SignedShortTag(), magnitude), hn::Set(SignedShortTag(), 0x7C00));
  const Shorts code =
      hn::Sub(finite, hn::BitCast(ShortTag(), hn::VecFromMask(SignedShortTag(), is_nan)));
  return hn::Or(code, hn::ShiftRight<8>(hn::Xor(bits, magnitude)));
}

// Whether every scale stays normal when the factor 256 between FP8 and fp16 is folded into it, as
// it must for the result to be exact.
HWY_INLINE bool have_headroom(const float* scales, int64_t count, int64_t span) {
  bool all = scales != nullptr;
  for (int64_t at = 0; all && at < count; at += span, ++scales)
    all = *scales > 0x1p-118F && *scales < 0x1p119F;
  return all;
}

// Each direction is two short loops, since one loop with a long chain of latencies stalls.
HWY_INLINE void widen_through_fp16(const void* codes, int64_t count, const float* scales,
                                   int64_t span, float* values) {
  HWY_ALIGN uint16_t halves[kTileLength];
  for (int64_t at = 0; at < count; at += pair_lanes())
    hn::Store(fp16_of(codes, at), ShortTag(), halves + at);
  for (int64_t at = 0; at < count;) {
    const Floats scale = floats(*scales++ * 0x1p8F);
    for (const int64_t end = at + span; at < end; at += pair_lanes())
      store_nearest_canonical(Codec::fp32, times(load_fp16(halves, at), scale), values, at);
  }
}

HWY_INLINE void narrow_through_fp16(const float* values, int64_t count, const float* scales,
                                    int64_t span, void* codes) {
  HWY_ALIGN uint16_t halves[kTileLength];
  for (int64_t at = 0; at < count;) {
    const Floats scale = floats(*scales++ * 0x1p-8F);
    for (const int64_t end = at + span; at < end; at += pair_lanes())
      store_toward_fp8(times(load(Codec::fp32, values, at), scale), halves + at);
  }
  for (int64_t at = 0; at < count; at += pair_lanes()) store_bytes(fp8_of(halves + at), codes, at);
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
