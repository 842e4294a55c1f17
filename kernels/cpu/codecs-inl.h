// kernels/codecs.h and kernels/random.h, a vector at a time. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_CODECS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_CODECS_INL_H
#undef OPTBENCH_KERNELS_CPU_CODECS_INL_H
#else
#define OPTBENCH_KERNELS_CPU_CODECS_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/codecs.h"

// Highway's own conversions truncate bf16, and misround fp16 where F16C is missing.
#undef OPTBENCH_HARDWARE_FP16
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
#define OPTBENCH_HARDWARE_FP16
#endif

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Capped so that the smallest block is a whole number of vectors.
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

// For operands under 2^31: the signed comparison is one instruction everywhere.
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

template <class Code>
HWY_INLINE void store_codes(Words value, void* codes, int64_t at) {
  const hn::Rebind<Code, FloatTag> tag;
  hn::StoreU(hn::TruncateTo(tag, value), tag, static_cast<Code*>(codes) + at);
}

HWY_INLINE Words mix_lanes(Words x) {
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), words(kMixFirst));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), words(kMixSecond));
  return hn::Xor(x, hn::ShiftRight<16>(x));
}

HWY_INLINE Words draws(Counter counter) {
  const Words low = hn::Add(words(counter.low), hn::Iota(WordTag(), 0));
  return hn::ShiftRight<32 - kDrawBits>(mix_lanes(hn::Xor(mix_lanes(low), words(counter.high))));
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

// `increment` is added to a normal value's dropped bits before they are cut off.
template <class Format>
HWY_INLINE Words finish_minifloat(Floats value, Words increment, Words subnormal) {
  const Words magnitude = magnitude_bits(value);
  Words code = hn::ShiftRight<Format::kDroppedBits>(
      hn::Add(hn::Sub(magnitude, words(Format::kRebias)), increment));
  code = hn::Min(code, words(Format::kOverflowCode));
  code = hn::IfThenElse(below(magnitude, words(Format::kMinNormalBits)), subnormal, code);
  code = hn::IfThenElse(below(words(kInfinityBits), magnitude), words(Format::kNanCode), code);
  return hn::Or(code, hn::ShiftRight<Format::kSignShift>(hn::Xor(as_words(value), magnitude)));
}

template <int kDroppedBits>
HWY_INLINE Words ties_to_even_increment(Words bits) {
  return hn::Add(words((1U << (kDroppedBits - 1)) - 1),
                 hn::And(hn::ShiftRight<kDroppedBits>(bits), words(1)));
}

template <class Format>
HWY_INLINE Words nearest_minifloat(Floats value) {
  const Floats anchor = floats(Format::kSubnormalAnchor);
  return finish_minifloat<Format>(
      value, ties_to_even_increment<Format::kDroppedBits>(as_words(value)),
      hn::Sub(as_words(hn::Add(hn::Abs(value), anchor)), as_words(anchor)));
}

template <class Format>
HWY_INLINE Words stochastic_minifloat(Floats value, Words draw) {
  // The clamp keeps lanes that will not be used within the range of the conversion.
  const Floats small = as_floats(hn::Min(magnitude_bits(value), words(Format::kMinNormalBits)));
  const Words fixed_point = hn::BitCast(
      WordTag(), hn::ConvertTo(IntTag(), hn::Mul(small, floats(Format::kDrawsPerUnit))));
  return finish_minifloat<Format>(value, hn::ShiftRight<kDrawBits - Format::kDroppedBits>(draw),
                                  hn::ShiftRight<kDrawBits>(hn::Add(fixed_point, draw)));
}

// The values of the codes from `at` on, before any scale.
HWY_INLINE Floats load(Codec codec, const void* codes, int64_t at) {
  if (codec == Codec::fp32) return hn::LoadU(FloatTag(), static_cast<const float*>(codes) + at);
  if (codec == Codec::bf16) return as_floats(hn::ShiftLeft<16>(load_codes<uint16_t>(codes, at)));
  if (codec == Codec::scaled_fp8) return decode_minifloat<Fp8>(load_codes<uint8_t>(codes, at));
#ifdef OPTBENCH_HARDWARE_FP16
  const hn::Rebind<hwy::float16_t, FloatTag> half;
  return hn::PromoteTo(FloatTag(), hn::LoadU(half, static_cast<const hwy::float16_t*>(codes) + at));
#else
  return decode_minifloat<Fp16>(load_codes<uint16_t>(codes, at));
#endif
}

HWY_INLINE void store_nearest(Codec codec, Floats value, void* codes, int64_t at) {
  if (codec == Codec::fp32) {
    hn::StoreU(value, FloatTag(), static_cast<float*>(codes) + at);
  } else if (codec == Codec::bf16) {
    const Words bits = with_one_nan(value);
    store_codes<uint16_t>(hn::ShiftRight<16>(hn::Add(bits, ties_to_even_increment<16>(bits))),
                          codes, at);
  } else if (codec == Codec::scaled_fp8) {
    store_codes<uint8_t>(nearest_minifloat<Fp8>(value), codes, at);
  } else {
#ifdef OPTBENCH_HARDWARE_FP16
    const hn::Rebind<hwy::float16_t, FloatTag> half;
    hn::StoreU(hn::DemoteTo(half, value), half, static_cast<hwy::float16_t*>(codes) + at);
#else
    store_codes<uint16_t>(nearest_minifloat<Fp16>(value), codes, at);
#endif
  }
}

// Not for fp32, which has nothing to round.
HWY_INLINE void store_stochastic(Codec codec, Floats value, Words draw, void* codes, int64_t at) {
  if (codec == Codec::bf16) {
    const Words bits = hn::Add(with_one_nan(value), hn::ShiftRight<kDrawBits - 16>(draw));
    store_codes<uint16_t>(hn::ShiftRight<16>(bits), codes, at);
  } else if (codec == Codec::scaled_fp8) {
    store_codes<uint8_t>(stochastic_minifloat<Fp8>(value, draw), codes, at);
  } else {
    store_codes<uint16_t>(stochastic_minifloat<Fp16>(value, draw), codes, at);
  }
}

HWY_INLINE Floats load_split(const void* params, const void* remainders, int64_t at) {
  const Words low = load_codes<uint16_t>(remainders, at);
  const Words high = hn::Sub(load_codes<uint16_t>(params, at), hn::ShiftRight<15>(low));
  return as_floats(hn::Or(hn::ShiftLeft<16>(high), low));
}

HWY_INLINE void store_split(Floats master, void* params, void* remainders, int64_t at) {
  const Words bits = with_one_nan(master);
  store_codes<uint16_t>(hn::ShiftRight<16>(hn::Add(bits, words(0x8000))), params, at);
  store_codes<uint16_t>(bits, remainders, at);
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
