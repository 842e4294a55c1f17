// The rule and the storage formats of one tensor.
#pragma once

#include <cstdint>

#include "generated/rule_names.h"
#include "kernels/host_device.h"

namespace optbench::kernels {

enum class Codec : uint8_t {
  none,
  fp32,
  bf16,
  fp16,
  scaled_fp16,
  scaled_fp8,
  remainder,
  kahan,
  signed_codebook,
  unsigned_codebook
};

// Short names, for the rules' lists of hot formats.
inline constexpr Codec kF32 = Codec::fp32;
inline constexpr Codec kB16 = Codec::bf16;

// What one scale covers. `none` exactly when no array of the tensor is scaled.
enum class Scaling : uint8_t { none, tensor, block };

inline constexpr int kSmallestBlock = 32;
inline constexpr int kLargestBlock = 256;

// Only a moment has a codebook, and only under Scaling::block. It always rounds to nearest.
OPTBENCH_INLINE constexpr bool is_codebook(Codec codec) {
  return codec == Codec::signed_codebook || codec == Codec::unsigned_codebook;
}

OPTBENCH_INLINE constexpr bool is_scaled(Codec codec) {
  return codec == Codec::scaled_fp16 || codec == Codec::scaled_fp8 || is_codebook(codec);
}

// A split master is the bf16 parameter and 16 bits of its own.
OPTBENCH_INLINE constexpr bool is_split(Codec codec) {
  return codec == Codec::remainder || codec == Codec::kahan;
}

// Whether the master alone holds the weight, so that the parameter is only written.
OPTBENCH_INLINE constexpr bool is_whole_master(Codec codec) {
  return codec != Codec::none && !is_split(codec);
}

// Each byte of the code that stands for zero.
OPTBENCH_INLINE constexpr int zero_code(Codec codec) {
  return codec == Codec::signed_codebook ? 127 : 0;
}

OPTBENCH_INLINE constexpr int code_bytes(Codec codec) {
  switch (codec) {
    case Codec::none:
      return 0;
    case Codec::scaled_fp8:
    case Codec::signed_codebook:
    case Codec::unsigned_codebook:
      return 1;
    case Codec::fp32:
      return 4;
    default:
      return 2;
  }
}

// The same numbers as lib/core's Algorithm.
enum class Rule : uint8_t { OPTBENCH_RULES(OPTBENCH_ENUMERATOR) };

inline constexpr int kMostMoments = OPTBENCH_MOST_MOMENTS;

struct Formats {
  Codec param = Codec::fp32;  // none: an FP8 parameter, which is cast after the update
  Codec grad = Codec::fp32;
  Codec master = Codec::none;
  Codec moment[kMostMoments] = {};  // in the order of the rule's spec; none for those not kept
  Scaling scaling = Scaling::none;
  bool stochastic = false;
  Rule rule = {};

  bool operator==(const Formats&) const = default;
};

OPTBENCH_INLINE constexpr int moment_count(const Formats& formats) {
  int count = 0;
  while (count < kMostMoments && formats.moment[count] != Codec::none) ++count;
  return count;
}

}  // namespace optbench::kernels
