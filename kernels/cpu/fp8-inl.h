// Short ways to and from FP8, for arrays with no extreme value or scale. Highway includes this once
// per target.
#if defined(OPTBENCH_KERNELS_CPU_FP8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_FP8_INL_H
#undef OPTBENCH_KERNELS_CPU_FP8_INL_H
#else
#define OPTBENCH_KERNELS_CPU_FP8_INL_H
#endif

#include <hwy/highway.h>

#include <cmath>

#include "kernels/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

// An E4M3 magnitude, shifted left by 7 bits, is the fp16 of its value / 256, subnormals included.
HWY_INLINE void fp8_to_fp16(const void* codes, int64_t count, uint16_t* halves) {
#if HWY_TARGET == HWY_SCALAR
  for (int64_t at = 0; at < count; ++at) {
    const int bits = static_cast<const int8_t*>(codes)[at] * 128;
    halves[at] = static_cast<uint16_t>(bits ^ ((bits + 0x80) & 0x4000));
  }
#else
  const hn::Rebind<int8_t, ShortTag> bytes;
  for (int64_t at = 0; at < count; at += pair_lanes()) {
    const auto extended =
        hn::PromoteTo(SignedShortTag(), hn::LoadU(bytes, static_cast<const int8_t*>(codes) + at));
    const Shorts bits = hn::ShiftLeft<7>(hn::BitCast(ShortTag(), extended));
    // Bit 14, the top of the exponent, is a copy of the sign, and must be set only in a NaN. Only
    // the NaN's magnitude carries into it.
    hn::Store(hn::Xor(bits, hn::And(hn::Add(bits, shorts(0x80)), shorts(0x4000))), ShortTag(),
              halves + at);
  }
#endif
}

// The factor that fp8_to_fp16 leaves for the scale.
inline constexpr float kFp8OverFp16 = 256;

// Whether no scale overflows when it takes that factor.
HWY_INLINE bool have_headroom(const float* scales, int64_t count, int64_t span) {
  bool all = true;
  for (int64_t at = 0; at < count; at += span) all &= std::fabs(*scales++) < 0x1p119F;
  return all;
}

#if HWY_TARGET != HWY_SCALAR

HWY_INLINE Words greater_bytes(Words a, Words b) {
  return hn::BitCast(WordTag(), hn::Max(hn::BitCast(ByteTag(), a), hn::BitCast(ByteTag(), b)));
}

// Rounds values times scales to nearest. Returns false, and the codes are then wrong, if a product
// is a NaN or is 2^24 or more. kFit promises that every product rounds to at most 448.
//
// Let e be a product's exponent field, or that of the smallest normal FP8 value if that is more.
// Floats of exponent e + 20 are one FP8 spacing apart, so adding one with the product's sign rounds
// the product to n spacings, and adds n to that float's low bits. Those start as 8 e + 2048 sign,
// which makes the sum the code, but for a constant and the sign's place.
template <bool kFit>
HWY_NOINLINE bool narrow_to_fp8(const float* values, int64_t count, const float* scales,
                                int64_t span, void* codes) {
  constexpr uint32_t kLeastExponent = Fp8::kMinNormalBits >> 23;
  constexpr uint32_t kMostExponent = 150;  // keeps the code, before it saturates, within a byte
  const Words to_anchor = opaque(words((1 << 23) + 8));
  Words greatest = words(0);
  const auto rounded = [&](Floats x) OPTBENCH_LAMBDA {
    const Words sign_and_exponent =
        greater_bytes(hn::ShiftRight<23>(as_words(x)), words(kLeastExponent));
    if (!kFit) greatest = greater_bytes(greatest, sign_and_exponent);
    return as_words(
        hn::MulAdd(as_floats(hn::Mul(sign_and_exponent, to_anchor)), floats(0x1p20F), x));
  };
  // Two short loops, since one loop with a long chain of latencies stalls.
  HWY_ALIGN uint16_t sums[kTileLength];
  for (int64_t at = 0; at < count;) {
    const Floats scale = floats(*scales++);
    for (const int64_t end = at + span; at < end; at += pair_lanes()) {
      const Pair x = times(load(Codec::fp32, values, at), scale);
      hn::Store(lower_halves(rounded(x.low), rounded(x.high)), ShortTag(), sums + at);
    }
  }
  const auto most = hn::BitCast(ByteTag(), shorts(0xFF00 | Fp8::kOverflowCode));
  for (int64_t at = 0; at < count; at += pair_lanes()) {
    Shorts code = hn::Sub(hn::Load(ShortTag(), sums + at), shorts(8 * kLeastExponent));
    if (!kFit) code = hn::BitCast(ShortTag(), hn::Min(hn::BitCast(ByteTag(), code), most));
    // The difference moves a sign from bit 11 to bit 7, and without one it wraps around.
    store_interleaved_bytes<0>(hn::Min(code, hn::Sub(code, shorts(2048 - 128))), codes, at);
  }
  return kFit || largest(hn::And(greatest, words(0xFF))) <= kMostExponent;
}

#else

template <bool kFit>
bool narrow_to_fp8(const float*, int64_t, const float*, int64_t, void*) {
  return false;
}

#endif

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
