// A sum of squares of finite fp32 values with no rounding: an integer in units of 2^-298.
#pragma once

#include <cstdint>

#include "kernels/codecs.h"

namespace optbench::kernels {

// A square spans at most 554 bits, and a sum of 2^63 squares needs 63 more.
inline constexpr int kExactDigits = 20;

// The digits are in base 2^32. Each has room for 2^32 additions between calls of propagate_carries.
struct ExactSum {
  unsigned long long digit[kExactDigits];  // the type that CUDA's atomicAdd takes
};

struct SquareDigits {
  int first;
  uint32_t digit[3];
};

OPTBENCH_INLINE SquareDigits square_digits(float value) {
  const uint32_t magnitude = bits_of(value) & kMagnitudeMask;
  const uint32_t exponent = magnitude >> 23;
  const uint64_t significand = (magnitude & 0x7FFFFF) | (exponent == 0 ? 0 : 0x800000);
  const uint32_t position = 2 * (greater(exponent, 1U) - 1);
  const uint32_t shift = position % 32;
  const uint64_t square = significand * significand;
  const uint64_t upper = square >> (32 - shift);
  return {static_cast<int>(position / 32),
          {static_cast<uint32_t>(square << shift), static_cast<uint32_t>(upper),
           static_cast<uint32_t>(upper >> 32)}};
}

OPTBENCH_INLINE void propagate_carries(ExactSum& sum) {
  for (int i = 0; i + 1 < kExactDigits; ++i) {
    sum.digit[i + 1] += sum.digit[i] >> 32;
    sum.digit[i] &= 0xFFFFFFFF;
  }
}

// Rounds the sum to the nearest double, ties to even.
OPTBENCH_INLINE double round_to_double(ExactSum& sum) {
  propagate_carries(sum);
  int position = 32 * kExactDigits;
  uint64_t leading = 0;
  while (position > 0 && (leading >> 63) == 0) {
    --position;
    leading = (leading << 1) | ((sum.digit[position / 32] >> (position % 32)) & 1);
  }
  // Anything below the leading 64 bits only breaks a tie.
  uint64_t below = sum.digit[position / 32] & ((uint64_t{1} << (position % 32)) - 1);
  for (int i = 0; i < position / 32; ++i) below |= sum.digit[i];
  const auto unit = reinterpret_bits<double>(static_cast<uint64_t>(1023 - 298 + position) << 52);
  return static_cast<double>(leading | (below == 0 ? 0 : 1)) * unit;
}

}  // namespace optbench::kernels
