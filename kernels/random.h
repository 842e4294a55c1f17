// The counter-based draws behind stochastic rounding; lib/reference/random.cpp defines them.
#pragma once

#include <cstdint>

#include "kernels/host_device.h"

namespace optbench::kernels {

inline constexpr int kDrawBits = 16;

inline constexpr uint32_t kMixFirst = 0x7FEB352D;
inline constexpr uint32_t kMixSecond = 0x846CA68B;

OPTBENCH_INLINE uint64_t absorb(uint64_t key, uint64_t word) {
  uint64_t x = (key ^ word) + 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

OPTBENCH_INLINE uint64_t rounding_key(uint64_t seed, int state, uint64_t tensor, uint64_t step) {
  const uint64_t microbatch = 0;
  const uint64_t purpose = absorb(absorb(0, seed), static_cast<uint64_t>(state));
  return absorb(absorb(absorb(purpose, tensor), step), microbatch);
}

// The generator's input for the elements 2 x pair and 2 x pair + 1 of a logical tensor. Adding to
// `low` gives that of a later pair, as long as no multiple of 2^32 pairs lies between.
struct Counter {
  uint32_t low;
  uint32_t high;
};

OPTBENCH_INLINE Counter counter_at(uint64_t key, int64_t pair) {
  return {static_cast<uint32_t>(key) + static_cast<uint32_t>(pair),
          static_cast<uint32_t>(key >> 32) + static_cast<uint32_t>(pair >> 32)};
}

// The draws of the pair that is `offset` after the counter's: the even element's in the low half,
// and the odd one's in the high half.
OPTBENCH_INLINE uint32_t draw_pair(Counter counter, uint32_t offset) {
  uint32_t x = counter.low + offset;
  x = (x ^ (x >> 16)) * kMixFirst;
  x = (x ^ (x >> 15) ^ counter.high) * kMixSecond;
  return x ^ (x >> 16);
}

OPTBENCH_INLINE uint32_t draw(uint64_t key, int64_t index) {
  const uint32_t both = draw_pair(counter_at(key, index >> 1), 0);
  return (index & 1) != 0 ? both >> kDrawBits : both & 0xFFFF;
}

}  // namespace optbench::kernels
