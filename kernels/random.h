// The counter-based draws behind stochastic rounding; docs/formats.md defines them.
#pragma once

#include <cstdint>

#include "kernels/host_device.h"

namespace optbench::kernels {

// A draw is wide enough to cover the 20 bits that FP8 drops from an fp32 significand.
inline constexpr int kDrawBits = 20;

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

// A draw is the top bits of mix(mix(low) ^ high), with mix(x) = fold(scramble(fold(x))). fold is
// linear and its own inverse, so the two folds in the middle reduce to one fold of `high`.
OPTBENCH_INLINE uint32_t fold(uint32_t x) { return x ^ (x >> 16); }

OPTBENCH_INLINE uint32_t scramble(uint32_t x) {
  x *= kMixFirst;
  return (x ^ (x >> 15)) * kMixSecond;
}

// The generator's input for one element; adding a lane's offset to `low` gives that of a later one.
// The elements that share a Counter must not cross an index that is a multiple of 2^32.
struct Counter {
  uint32_t low;
  uint32_t high;
};

OPTBENCH_INLINE Counter counter_at(uint64_t key, int64_t index) {
  return {static_cast<uint32_t>(key) + static_cast<uint32_t>(index),
          static_cast<uint32_t>(key >> 32) + static_cast<uint32_t>(index >> 32)};
}

OPTBENCH_INLINE uint32_t draw(Counter counter, uint32_t lane) {
  return fold(scramble(scramble(fold(counter.low + lane)) ^ fold(counter.high))) >>
         (32 - kDrawBits);
}

}  // namespace optbench::kernels
