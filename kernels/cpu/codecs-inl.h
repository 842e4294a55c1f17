// kernels/codecs.h, a vector at a time. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_CODECS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_CODECS_INL_H
#undef OPTBENCH_KERNELS_CPU_CODECS_INL_H
#else
#define OPTBENCH_KERNELS_CPU_CODECS_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/codecs.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// The vector length is capped so that kSmallestBlock is a whole number of vectors.
inline constexpr int kMaxLanes = 16;
using FloatTag = hn::CappedTag<float, kMaxLanes>;
using WordTag = hn::RebindToUnsigned<FloatTag>;
using IntTag = hn::RebindToSigned<FloatTag>;
#if HWY_TARGET != HWY_SCALAR
using ByteTag = hn::Repartition<uint8_t, FloatTag>;
#endif
using Floats = hn::Vec<FloatTag>;
using Words = hn::Vec<WordTag>;

HWY_INLINE int64_t lanes() { return static_cast<int64_t>(hn::Lanes(FloatTag())); }
HWY_INLINE Floats floats(float value) { return hn::Set(FloatTag(), value); }
HWY_INLINE Words words(uint32_t value) { return hn::Set(WordTag(), value); }
HWY_INLINE Words as_words(Floats value) { return hn::BitCast(WordTag(), value); }
HWY_INLINE Floats as_floats(Words bits) { return hn::BitCast(FloatTag(), bits); }

// Hides a constant from GCC, which would turn one multiplication by it into two shifts and a sum.
HWY_INLINE Words opaque(Words constant) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm("" : "+v"(constant.raw));
#endif
  return constant;
}

// a < b, for operands under 2^31. A signed comparison is one instruction on every target.
HWY_INLINE hn::Mask<WordTag> below(Words a, Words b) {
  return hn::RebindMask(WordTag(), hn::Lt(hn::BitCast(IntTag(), a), hn::BitCast(IntTag(), b)));
}

HWY_INLINE Words magnitude_bits(Floats value) {
  return hn::And(as_words(value), words(kMagnitudeMask));
}

HWY_INLINE Words finite_magnitudes(Floats value) {
  const Words magnitude = magnitude_bits(value);
  return hn::IfThenElseZero(below(magnitude, words(kInfinityBits)), magnitude);
}

HWY_INLINE uint32_t largest(Words magnitudes) {
  return hn::GetLane(hn::MaxOfLanes(WordTag(), magnitudes));
}

HWY_INLINE Words with_one_nan(Floats value) {
  return as_words(hn::IfThenElse(hn::IsNaN(value), as_floats(words(kQuietNanBits)), value));
}

// `value` must be from 0 to below 2^31. On x86, ConvertTo adds operations for those that are not.
HWY_INLINE Words truncated(Floats value) {
#if HWY_TARGET == HWY_AVX2
  return Words{_mm256_cvttps_epi32(value.raw)};
#else
  return hn::BitCast(WordTag(), hn::ConvertTo(IntTag(), value));
#endif
}

template <class Code>
HWY_INLINE Words load_codes(const void* codes, int64_t at) {
  const hn::Rebind<Code, FloatTag> tag;
  const auto loaded = hn::LoadU(tag, static_cast<const Code*>(codes) + at);
  if constexpr (sizeof(Code) == sizeof(uint32_t)) {
    return loaded;
  } else {
    return hn::PromoteTo(WordTag(), loaded);
  }
}

// The 16-bit codes from `at` on, each in the upper half of a lane.
HWY_INLINE Words load_upper_halves(const void* codes, int64_t at) {
#if HWY_TARGET == HWY_AVX2
  // A load can fill both 128-bit blocks at no cost, so one shuffle does for a widening and a shift.
  const __m256i both = _mm256_broadcastsi128_si256(
      _mm_loadu_si128(reinterpret_cast<const __m128i*>(static_cast<const uint16_t*>(codes) + at)));
  const __m256i places = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1,
                                           0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
  return Words{_mm256_shuffle_epi8(both, places)};
#else
  return hn::ShiftLeft<16>(load_codes<uint16_t>(codes, at));
#endif
}

template <class Format>
HWY_INLINE Floats decode_minifloat(Words code) {
  const Words magnitude = hn::And(code, words(Format::kNanCode));
  const Floats subnormal = hn::Mul(hn::ConvertTo(FloatTag(), hn::BitCast(IntTag(), magnitude)),
                                   floats(Format::kQuantum));
  Words bits = hn::Add(hn::ShiftLeft<Format::kDroppedBits>(magnitude), words(Format::kRebias));
  bits = hn::IfThenElse(below(magnitude, words(Format::kMinNormalCode)), as_words(subnormal), bits);
  if constexpr (!Format::kSaturates) {
    bits =
        hn::IfThenElse(hn::Eq(magnitude, words(Format::kOverflowCode)), words(kInfinityBits), bits);
  }
  bits = hn::IfThenElse(below(words(Format::kOverflowCode), magnitude), words(kQuietNanBits), bits);
  return as_floats(hn::Or(bits, hn::ShiftLeft<Format::kSignShift>(hn::Xor(code, magnitude))));
}

// Clamps a code that may be too large, and gives it the value's sign or makes it a NaN.
template <class Format>
HWY_INLINE Words finish_minifloat(Floats value, Words code) {
  const Words magnitude = magnitude_bits(value);
  const Words nan = hn::VecFromMask(WordTag(), below(words(kInfinityBits), magnitude));
  code = hn::Or(hn::Min(code, words(Format::kOverflowCode)), hn::And(nan, words(Format::kNanCode)));
  return hn::Or(code, hn::ShiftRight<Format::kSignShift>(hn::Xor(as_words(value), magnitude)));
}

template <int kDroppedBits>
HWY_INLINE Words ties_to_even_increment(Words bits) {
  return hn::Add(words((1U << (kDroppedBits - 1)) - 1),
                 hn::And(hn::ShiftRight<kDroppedBits>(bits), words(1)));
}

// Both roundings split a magnitude at the smallest normal value. The part up to there becomes a
// subnormal code (or the smallest normal one), the excess is an integer, and the two are added.
template <class Format>
HWY_INLINE Words nearest_minifloat(Floats value) {
  const Floats anchor = floats(Format::kSubnormalAnchor);
  const Words small = hn::Min(magnitude_bits(value), words(Format::kMinNormalBits));
  const Words above = hn::Sub(magnitude_bits(value), small);
  const Words normal = hn::ShiftRight<Format::kDroppedBits>(
      hn::Add(above, ties_to_even_increment<Format::kDroppedBits>(above)));
  return finish_minifloat<Format>(
      value,
      hn::Add(normal, hn::Sub(as_words(hn::Add(as_floats(small), anchor)), as_words(anchor))));
}

// The result has the code in its top bits, and below them what was rounded away. A NaN gets the
// code of an overflow.
template <class Format>
HWY_INLINE Words toward_stochastic_minifloat(Floats value, Words draw) {
  constexpr int kFractionBits = Format::kSignShift;
  constexpr uint32_t kOverflowBits =
      (Format::kOverflowCode << Format::kDroppedBits) + Format::kRebias;
  const Words magnitude = magnitude_bits(value);
  const Words small = hn::Min(magnitude, words(Format::kMinNormalBits));
  const Words above = hn::Sub(hn::Min(magnitude, words(kOverflowBits)), small);
  const Floats units = hn::Mul(as_floats(small), floats((1 << kFractionBits) / Format::kQuantum));
  const Words fixed_point =
      hn::Add(truncated(units), hn::ShiftLeft<kFractionBits - Format::kDroppedBits>(above));
  if constexpr (kFractionBits > kDrawBits) draw = hn::ShiftLeft<kFractionBits - kDrawBits>(draw);
  return hn::Or(hn::Add(fixed_point, draw), hn::Xor(as_words(value), magnitude));
}

// The result's upper half is the nearest bf16. NaNs must have gone through with_one_nan.
HWY_INLINE Words toward_nearest_bf16(Words bits) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  // The increment is 0x7FFF plus bit 16. Its negative takes two operations where it takes three:
  // move byte 2 to byte 0, and keep its last bit, inverted, under a constant.
  alignas(16) static constexpr uint32_t kThirdBytes[4] = {0x80808002, 0x80808006, 0x8080800A,
                                                          0x8080800E};
  const Words third = hn::TableLookupBytesOr0(bits, hn::LoadDup128(WordTag(), kThirdBytes));
  return hn::Sub(bits, hn::AndNot(third, words(0xFFFF8001)));
#else
  return hn::Add(bits, ties_to_even_increment<16>(bits));
#endif
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
