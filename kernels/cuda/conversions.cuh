// The conversions of kernels/codecs.h for a packet. A GPU converts two values in one instruction.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "kernels/codecs.h"
#include "kernels/cuda/packet.cuh"

namespace optbench::kernels::cuda {

// The tests' host build counts as having them, so that it runs the code of current GPUs.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
inline constexpr bool kHasFp8Instructions = false;
#else
inline constexpr bool kHasFp8Instructions = true;
#endif

using GroupValues = float[kGroupLength];

template <Codec kCodec>
using CodecTag = std::integral_constant<Codec, kCodec>;

template <Codec kCodec>
using CodeOf = std::conditional_t<code_bytes(kCodec) == 4, uint32_t,
                                  std::conditional_t<code_bytes(kCodec) == 2, uint16_t, uint8_t>>;

// Turns a float format's codec into a type, so that the switch is taken once for many values.
template <class Action>
__device__ __forceinline__ void with_codec(CodecBit codec, Action action) {
  if (codec.is(Codec::fp32)) {
    action(CodecTag<Codec::fp32>());
  } else if (codec.is(Codec::bf16)) {
    action(CodecTag<Codec::bf16>());
  } else if (codec.is(Codec::scaled_fp8)) {
    action(CodecTag<Codec::scaled_fp8>());
  } else if (!codec.is(Codec::none)) {
    action(CodecTag<Codec::fp16>());
  }
}

// The values of a packet's codes, before any scale is applied.
template <Codec kCodec>
__device__ __forceinline__ void decode_packet(const Packet& packet, GroupValues& values) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  if constexpr (kCodec == Codec::scaled_fp8) {
    OPTBENCH_UNROLL
    for (int i = 0; i < kGroupLength; i += 2) {
      const auto codes = static_cast<uint16_t>(packet.get<uint16_t>(i / 2));
      const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  } else
#endif
  {
    OPTBENCH_UNROLL
    for (int i = 0; i < kGroupLength; ++i)
      values[i] = decode(kCodec, packet.get<CodeOf<kCodec>>(i));
  }
}

template <int kRows>
__device__ __forceinline__ void decode_rows(CodecBit codec, const Packet (&packets)[kRows],
                                            GroupValues (&values)[kRows]) {
  with_codec(codec, [&](auto tag) {
    OPTBENCH_UNROLL
    for (int row = 0; row < kRows; ++row)
      decode_packet<decltype(tag)::value>(packets[row], values[row]);
  });
}

// The nearest codes of two values, in a format of one or two bytes, as they lie in memory.
template <Codec kCodec>
__device__ __forceinline__ uint32_t encode_pair(float low, float high) {
#if defined(__CUDA_ARCH__)
  if constexpr (kCodec == Codec::bf16) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else if constexpr (kCodec == Codec::fp16) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else if constexpr (kHasFp8Instructions) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
  } else
#endif
    return encode_nearest(kCodec, low) | encode_nearest(kCodec, high) << (8 * code_bytes(kCodec));
}

template <Codec kCodec>
__device__ __forceinline__ void encode_packet(const GroupValues& values, Packet& packet) {
  if constexpr (kCodec == Codec::fp32) {
    packet.fill<uint32_t>([&](int i) { return bits_of(values[i]); });
  } else {
    const uint32_t low = encode_pair<kCodec>(values[0], values[1]);
    const uint32_t high = encode_pair<kCodec>(values[2], values[3]);
    if constexpr (kCodec == Codec::scaled_fp8) {
      packet.take(low | high << 16);
    } else {
      packet.take(uint2{low, high});
    }
  }
}

// The upper halves of two words, as one word.
__device__ __forceinline__ uint32_t upper_halves(uint32_t low, uint32_t high) {
  return __byte_perm(low, high, 0x7632);
}

// The value of the code that Fp8::stochastic gives, except that it does not saturate. Multiplying
// by 2^-120 maps FP8's subnormals onto fp32's, so the same 20 bits are dropped at every magnitude.
// The bits that this product truncates lie below the draw's, and so could not change a carry.
__device__ __forceinline__ float round_to_fp8_grid(float value, uint32_t draw) {
  constexpr uint32_t kKept = ~0U << Fp8::kDroppedBits;
  const uint32_t bits = bits_of(__fmul_rz(value, 0x1p-120F)) + Fp8::increment_of(draw);
  return value != value ? value : float_of(bits & kKept) * 0x1p120F;
}

// The codes that encode_stochastic gives. `draws` holds the group's draws as 16-bit codes.
template <Codec kCodec>
__device__ __forceinline__ void encode_packet(const GroupValues& values, const Packet& draws,
                                              Packet& packet) {
  if constexpr (kCodec == Codec::bf16) {
    const auto sum = [&](int i) {
      return (values[i] != values[i] ? kQuietNanBits : bits_of(values[i])) + draws.get<uint16_t>(i);
    };
    packet.take(uint2{upper_halves(sum(0), sum(1)), upper_halves(sum(2), sum(3))});
  } else if constexpr (kCodec == Codec::scaled_fp8 && kHasFp8Instructions) {
    GroupValues rounded;
    OPTBENCH_UNROLL
    for (int i = 0; i < kGroupLength; ++i)
      rounded[i] = round_to_fp8_grid(values[i], draws.get<uint16_t>(i));
    encode_packet<kCodec>(rounded, packet);
  } else {
    packet.fill<CodeOf<kCodec>>(
        [&](int i) { return encode_stochastic(kCodec, values[i], draws.get<uint16_t>(i)); });
  }
}

// An FP8 parameter's codes: its masters are rounded to bf16, multiplied and rounded again.
__device__ __forceinline__ Packet cast_to_fp8(const GroupValues& masters, float factor) {
  Packet packet{};
  GroupValues values;
  encode_packet<Codec::bf16>(masters, packet);
  decode_packet<Codec::bf16>(packet, values);
  OPTBENCH_UNROLL
  for (float& value : values) value *= factor;
  encode_packet<Codec::scaled_fp8>(values, packet);
  return packet;
}

// The nearest bf16 value to a magnitude, as fp32 bits. Rounding keeps the order of magnitudes, so
// an FP8 cast may round the maximum of the masters instead of taking the maximum of the rounded
// ones.
__device__ __forceinline__ uint32_t bf16_magnitude_bits(float magnitude) {
  return encode_pair<Codec::bf16>(0, magnitude);
}

// The largest of `amax` and the values' magnitudes. NaNs are left out.
__device__ __forceinline__ float largest_magnitude(const GroupValues& values, float amax) {
  OPTBENCH_UNROLL
  for (const float value : values) amax = fmaxf(amax, fabsf(value));
  return amax;
}

// The same without infinities, which the product with zero turns into NaNs.
__device__ __forceinline__ float largest_finite_magnitude(const GroupValues& values, float amax) {
  OPTBENCH_UNROLL
  for (const float value : values) amax = fmaxf(amax, fmaf(value, 0, fabsf(value)));
  return amax;
}

}  // namespace optbench::kernels::cuda
