// Conversions between fp32 and each storage format, one value at a time.
#pragma once

#include <cstdint>

#include "kernels/formats.h"
#include "kernels/host_device.h"
#include "kernels/random.h"

#if defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace optbench::kernels {

inline constexpr uint32_t kMagnitudeMask = 0x7FFFFFFF;
inline constexpr uint32_t kInfinityBits = 0x7F800000;
inline constexpr uint32_t kQuietNanBits = 0x7FC00000;

// A float format with fewer exponent bits than fp32. If it has no infinities, overflow saturates.
template <int kExponentBits, int kMantissaBits, bool kHasInfinity>
struct Minifloat {
  static constexpr bool kSaturates = !kHasInfinity;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr int kSignShift = 31 - kExponentBits - kMantissaBits;
  static constexpr uint32_t kNanCode = (1U << (kExponentBits + kMantissaBits)) - 1;
  static constexpr uint32_t kMinNormalCode = 1U << kMantissaBits;
  static constexpr uint32_t kOverflowCode = kNanCode - (kHasInfinity ? kMinNormalCode - 1 : 1);
  static constexpr uint32_t kRebias = (127U - kBias) << 23;
  static constexpr uint32_t kMinNormalBits = (128U - kBias) << 23;
  static constexpr float kQuantum = 1.0F / static_cast<float>(1U << (kBias + kMantissaBits - 1));
  // Near this value, fp32 numbers are kQuantum apart, so adding it rounds to a subnormal code.
  static constexpr float kSubnormalAnchor = kQuantum * 0x1p23F;
  static constexpr float kDrawsPerUnit = static_cast<float>(1U << kDrawBits) / kQuantum;

  static OPTBENCH_INLINE float decode(uint32_t code) {
    const uint32_t magnitude = code & kNanCode;
    uint32_t bits = (magnitude << kDroppedBits) + kRebias;
    if (magnitude < kMinNormalCode) bits = bits_of(static_cast<float>(magnitude) * kQuantum);
    if (kHasInfinity && magnitude == kOverflowCode) bits = kInfinityBits;
    if (magnitude > kOverflowCode) bits = kQuietNanBits;
    return float_of(bits | ((code ^ magnitude) << kSignShift));
  }

  static OPTBENCH_INLINE uint32_t nearest(float value) {
    const uint32_t magnitude = bits_of(value) & kMagnitudeMask;
    const uint32_t increment = (1U << (kDroppedBits - 1)) - 1 + ((magnitude >> kDroppedBits) & 1);
    return finish(value,
                  magnitude < kMinNormalBits
                      ? bits_of(float_of(magnitude) + kSubnormalAnchor) - bits_of(kSubnormalAnchor)
                      : (magnitude - kRebias + increment) >> kDroppedBits);
  }

  // A draw, in units of the last bit of an fp32 significand.
  static OPTBENCH_INLINE uint32_t increment_of(uint32_t draw) {
    if constexpr (kDroppedBits < kDrawBits) {
      return draw >> (kDrawBits - kDroppedBits);
    } else {
      return draw << (kDroppedBits - kDrawBits);
    }
  }

  static OPTBENCH_INLINE uint32_t stochastic(float value, uint32_t draw) {
    const uint32_t magnitude = bits_of(value) & kMagnitudeMask;
    return finish(
        value,
        magnitude < kMinNormalBits
            ? (static_cast<uint32_t>(float_of(magnitude) * kDrawsPerUnit) + draw) >> kDrawBits
            : (magnitude - kRebias + increment_of(draw)) >> kDroppedBits);
  }

 private:
  static OPTBENCH_INLINE uint32_t finish(float value, uint32_t code) {
    const uint32_t bits = bits_of(value);
    if ((bits & kMagnitudeMask) > kInfinityBits) return kNanCode;
    return lesser(code, kOverflowCode) | ((bits & ~kMagnitudeMask) >> kSignShift);
  }
};

using Fp16 = Minifloat<5, 10, true>;
using Fp8 = Minifloat<4, 3, false>;

// Adding to a NaN's payload could carry into the sign, so NaNs become one value before rounding.
OPTBENCH_INLINE uint32_t bits_with_one_nan(float value) {
  const uint32_t bits = bits_of(value);
  return (bits & kMagnitudeMask) > kInfinityBits ? kQuietNanBits : bits;
}

// The value that a code stands for, before any scale is applied. Codebooks are in codebook.h.
OPTBENCH_INLINE float decode(Codec codec, uint32_t code) {
  switch (codec) {
    case Codec::bf16:
      return float_of(code << 16);
    case Codec::fp16:
    case Codec::scaled_fp16:
#if defined(__CUDA_ARCH__)
      return __half2float(__ushort_as_half(static_cast<uint16_t>(code)));
#else
      return Fp16::decode(code);
#endif
    case Codec::scaled_fp8:
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
      return __half2float(__nv_cvt_fp8_to_halfraw(static_cast<uint8_t>(code), __NV_E4M3));
#else
      return Fp8::decode(code);
#endif
    default:
      return float_of(code);
  }
}

OPTBENCH_INLINE uint32_t encode_nearest(Codec codec, float value) {
  switch (codec) {
    case Codec::bf16: {
#if defined(__CUDA_ARCH__)
      return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
      const uint32_t bits = bits_with_one_nan(value);
      return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
#endif
    }
    case Codec::fp16:
    case Codec::scaled_fp16:
#if defined(__CUDA_ARCH__)
      return __half_as_ushort(__float2half_rn(value));
#else
      return Fp16::nearest(value);
#endif
    case Codec::scaled_fp8:
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
      return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
#else
      return Fp8::nearest(value);
#endif
    default:
      return bits_of(value);
  }
}

// Rounds away from zero when the dropped fraction plus draw / 2^kDrawBits reaches 1.
OPTBENCH_INLINE uint32_t encode_stochastic(Codec codec, float value, uint32_t draw) {
  switch (codec) {
    case Codec::bf16:
      return (bits_with_one_nan(value) + draw) >> 16;
    case Codec::fp16:
    case Codec::scaled_fp16:
      return Fp16::stochastic(value, draw);
    case Codec::scaled_fp8:
      return Fp8::stochastic(value, draw);
    default:
      return bits_of(value);
  }
}

// A master as a bf16 parameter and 16 more bits. A remainder is the master's own low bits, signed,
// beside a parameter whose ties go away from zero. A Kahan compensation is what rounding took from
// the parameter, as a second bf16 value.
struct SplitMaster {
  uint32_t param;
  uint32_t rest;
};

OPTBENCH_INLINE SplitMaster split_master(Codec codec, float master) {
  if (codec == Codec::kahan) {
    const uint32_t param = encode_nearest(Codec::bf16, master);
    // Subtracting an infinite parameter would turn the master into a NaN.
    const bool is_finite = ((param << 16) & kMagnitudeMask) < kInfinityBits;
    return {param,
            is_finite ? encode_nearest(Codec::bf16, master - decode(Codec::bf16, param)) : 0};
  }
  const uint32_t bits = bits_with_one_nan(master);
  return {(bits + 0x8000) >> 16, bits & 0xFFFF};
}

OPTBENCH_INLINE float join_master(Codec codec, SplitMaster split) {
  if (codec == Codec::kahan)
    return decode(Codec::bf16, split.param) + decode(Codec::bf16, split.rest);
  return float_of(((split.param - (split.rest >> 15)) << 16) | split.rest);
}

}  // namespace optbench::kernels
