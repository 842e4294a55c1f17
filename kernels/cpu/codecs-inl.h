// kernels/codecs.h and kernels/random.h, a vector at a time. Highway includes this once per target.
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
using Floats = hn::Vec<FloatTag>;
using Words = hn::Vec<WordTag>;

HWY_INLINE int64_t lanes() { return static_cast<int64_t>(hn::Lanes(FloatTag())); }
HWY_INLINE Floats floats(float value) { return hn::Set(FloatTag(), value); }
HWY_INLINE Words words(uint32_t value) { return hn::Set(WordTag(), value); }
HWY_INLINE Words as_words(Floats value) { return hn::BitCast(WordTag(), value); }
HWY_INLINE Floats as_floats(Words bits) { return hn::BitCast(FloatTag(), bits); }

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

template <class Code>
HWY_INLINE Words load_codes(const void* codes, int64_t at) {
  const hn::Rebind<Code, FloatTag> tag;
  return hn::PromoteTo(WordTag(), hn::LoadU(tag, static_cast<const Code*>(codes) + at));
}

HWY_INLINE Words draw_pairs(Words low, Words high) {
  Words x = hn::Mul(hn::Xor(low, hn::ShiftRight<16>(low)), words(kMixFirst));
  x = hn::Mul(hn::Xor(hn::Xor(x, high), hn::ShiftRight<15>(x)), words(kMixSecond));
  return hn::Xor(x, hn::ShiftRight<16>(x));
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

// A magnitude is split at the smallest normal value. The part up to there becomes a subnormal code
// (or the smallest normal one), the excess is rounded as an integer, and the two codes are added.
template <class Format>
HWY_INLINE Words subnormal_part(Floats value) {
  return hn::Min(magnitude_bits(value), words(Format::kMinNormalBits));
}

template <class Format>
HWY_INLINE Words nearest_minifloat(Floats value) {
  const Floats anchor = floats(Format::kSubnormalAnchor);
  const Words small = subnormal_part<Format>(value);
  const Words above = hn::Sub(magnitude_bits(value), small);
  const Words normal = hn::ShiftRight<Format::kDroppedBits>(
      hn::Add(above, ties_to_even_increment<Format::kDroppedBits>(above)));
  return finish_minifloat<Format>(
      value,
      hn::Add(normal, hn::Sub(as_words(hn::Add(as_floats(small), anchor)), as_words(anchor))));
}

template <class Format>
HWY_INLINE Words stochastic_minifloat(Floats value, Words draw) {
  const Words small = subnormal_part<Format>(value);
  const Words above = hn::Sub(magnitude_bits(value), small);
  const Floats units = hn::Mul(as_floats(small), floats(Format::kDrawsPerUnit));
  const Words fixed_point = hn::BitCast(WordTag(), hn::ConvertTo(IntTag(), units));
  if constexpr (Format::kDroppedBits > kDrawBits) {
    const Words excess = hn::ShiftRight<Format::kDroppedBits - kDrawBits>(above);
    return finish_minifloat<Format>(
        value, hn::ShiftRight<kDrawBits>(hn::Add(hn::Add(excess, draw), fixed_point)));
  } else {
    const Words normal = hn::ShiftRight<Format::kDroppedBits>(
        hn::Add(above, hn::ShiftRight<kDrawBits - Format::kDroppedBits>(draw)));
    return finish_minifloat<Format>(
        value, hn::Add(normal, hn::ShiftRight<kDrawBits>(hn::Add(fixed_point, draw))));
  }
}

// The result's upper half is the nearest bf16. NaNs must have gone through with_one_nan.
HWY_INLINE Words toward_nearest_bf16(Words bits) {
  return hn::Add(bits, ties_to_even_increment<16>(bits));
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
