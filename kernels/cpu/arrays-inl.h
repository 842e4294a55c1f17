// Conversions of whole arrays. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_ARRAYS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_ARRAYS_INL_H
#undef OPTBENCH_KERNELS_CPU_ARRAYS_INL_H
#else
#define OPTBENCH_KERNELS_CPU_ARRAYS_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/cpu/codebook-inl.h"
#include "kernels/cpu/fp8-inl.h"
#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

HWY_INLINE uint32_t code_at(Codec codec, const void* codes, int64_t at) {
  if (codec == Codec::fp32) return bits_of(static_cast<const float*>(codes)[at]);
  if (code_bytes(codec) == 1) return static_cast<const uint8_t*>(codes)[at];
  return static_cast<const uint16_t*>(codes)[at];
}

// widen_spans and narrow_spans take a whole number of Pairs, and at most kTileLength elements.
// `scales` is null, or has one scale for every `span` elements.
inline HWY_NOINLINE void widen_spans(Codec codec, const void* codes, int64_t count,
                                     const float* scales, int64_t span, float* values) {
  if (is_codebook(codec))
    return widen_codebook(code_table(codec), codes, count, scales, span, values);
  float factor = 1;
#ifdef OPTBENCH_HARDWARE_FP16
  // Two short loops, since one loop with a long chain of latencies stalls.
  HWY_ALIGN uint16_t halves[kTileLength];
  if (codec == Codec::scaled_fp8 && have_headroom(scales, count, span)) {
    fp8_to_fp16(codes, count, halves);
    codes = halves;
    codec = Codec::scaled_fp16;
    factor = kFp8OverFp16;
  }
#endif
  with_codec(codec, [=](auto known) OPTBENCH_LAMBDA {
    if (scales == nullptr || known == Codec::fp32 || known == Codec::bf16) {
      for (int64_t at = 0; at < count; at += pair_lanes())
        store_nearest_canonical(Codec::fp32, load(known, codes, at), values, at);
      return;
    }
    const float* next = scales;
    for (int64_t at = 0; at < count;) {
      const Floats scale = floats(*next++ * factor);
      for (const int64_t end = at + span; at < end; at += pair_lanes())
        store_nearest_canonical(Codec::fp32, times(load(known, codes, at), scale), values, at);
    }
  });
}

// The rounding is stochastic if `drawn`, one random draw for each element, is not null.
inline HWY_NOINLINE void narrow_spans(Codec codec, const float* values, int64_t count,
                                      const float* scales, int64_t span, const uint16_t* drawn,
                                      void* codes) {
  if (is_codebook(codec))
    return narrow_codebook(code_table(codec), values, count, scales, span, codes);
  if (codec == Codec::scaled_fp8 && drawn == nullptr &&
      narrow_to_fp8<false>(values, count, scales, span, codes))
    return;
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
  for (; at < count; ++at) {
    const uint32_t code = code_at(codec, codes, at);
    values[at] = is_codebook(codec) ? value_of_code(code_table(codec), code, scale)
                                    : decode(codec, code) * scale;
  }
}

inline void narrow(Codec codec, const float* values, int64_t count, float scale, void* codes) {
  int64_t at = 0;
  while (const int64_t length = lesser(kTileLength, (count - at) & -pair_lanes())) {
    narrow_spans(codec, values + at, length, is_scaled(codec) ? &scale : nullptr, length, nullptr,
                 static_cast<std::byte*>(codes) + at * code_bytes(codec));
    at += length;
  }
  for (; at < count; ++at) {
    const uint32_t code = is_codebook(codec) ? nearest_code(code_table(codec), values[at], scale)
                                             : encode_nearest(codec, values[at] * scale);
    if (codec == Codec::fp32) {
      static_cast<float*>(codes)[at] = float_of(code);
    } else if (code_bytes(codec) == 1) {
      static_cast<uint8_t*>(codes)[at] = static_cast<uint8_t>(code);
    } else {
      static_cast<uint16_t*>(codes)[at] = static_cast<uint16_t>(code);
    }
  }
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
