// The storage formats of one tensor, and the combinations that get a kernel of their own.
#pragma once

#include <cstdint>

#include "kernels/host_device.h"

namespace optbench::kernels {

enum class Codec : uint8_t { none, fp32, bf16, fp16, scaled_fp16, scaled_fp8, remainder };

// What one scale covers. `none` exactly when no array of the tensor is scaled.
enum class Scaling : uint8_t { none, tensor, block };

inline constexpr int kSmallestBlock = 32;
inline constexpr int kLargestBlock = 256;

OPTBENCH_INLINE constexpr bool is_scaled(Codec codec) {
  return codec == Codec::scaled_fp16 || codec == Codec::scaled_fp8;
}

OPTBENCH_INLINE constexpr int code_bytes(Codec codec) {
  switch (codec) {
    case Codec::none:
      return 0;
    case Codec::scaled_fp8:
      return 1;
    case Codec::fp32:
      return 4;
    default:
      return 2;
  }
}

struct Formats {
  Codec param = Codec::fp32;  // none: an FP8 parameter, which is cast after the update
  Codec grad = Codec::fp32;
  Codec master = Codec::none;
  Codec exp_avg = Codec::fp32;     // or the momentum buffer
  Codec exp_avg_sq = Codec::fp32;  // none: SGD
  Scaling scaling = Scaling::none;
  bool stochastic = false;
  bool amsgrad = false;

  bool operator==(const Formats&) const = default;
};

OPTBENCH_INLINE constexpr bool is_adam(const Formats& formats) {
  return formats.exp_avg_sq != Codec::none;
}

// Each back end has one kernel body that switches on a Formats. For these combinations it is also
// compiled with the switches folded away. Every entry costs build time on every instruction set.
inline constexpr int kHotCount = 10;
// The rest take one of two general variants: the fourth state would cost all of them registers.
inline constexpr int kGeneral = kHotCount;
inline constexpr int kGeneralAmsgrad = kHotCount + 1;
inline constexpr int kVariantCount = kHotCount + 2;

OPTBENCH_INLINE constexpr Formats hot_formats(int variant) {
  constexpr Codec kF32 = Codec::fp32;
  constexpr Codec kB16 = Codec::bf16;
  switch (variant) {
    case 0:
      return {kF32, kF32, Codec::none, kF32, kF32};
    case 1:
      return {kB16, kF32, kF32, kF32, kF32};
    case 2:
      return {kB16, kB16, kF32, kF32, kF32};
    case 3:
      return {kB16, kF32, kF32, kB16, kB16};
    case 4:
      return {kB16, kB16, kF32, kB16, kB16};
    case 5:
      return {kB16, kF32, Codec::remainder, kF32, kF32};
    case 6:
      return {kB16, kB16, Codec::remainder, kB16, kB16};
    case 7:
      return {kF32, kF32, Codec::none, kF32, Codec::none};
    case 8:
      return {kB16, kF32, kF32, kF32, Codec::none};
    default:
      return {kB16, kB16, kF32, Codec::scaled_fp8, Codec::scaled_fp8, Scaling::block};
  }
}

// The index of `formats` in the hot list, or a general variant.
inline int variant_of(const Formats& formats) {
  if (formats.amsgrad) return kGeneralAmsgrad;
  int variant = 0;
  while (variant < kHotCount && hot_formats(variant) != formats) ++variant;
  return variant;
}

template <int kVariant>
OPTBENCH_INLINE Formats formats_of_variant(const Formats& at_run_time) {
  if constexpr (kVariant >= kGeneral) {
    Formats formats = at_run_time;
    formats.amsgrad = kVariant == kGeneralAmsgrad;
    return formats;
  } else {
    return hot_formats(kVariant);
  }
}

}  // namespace optbench::kernels
