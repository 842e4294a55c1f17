// How many steps a job may skip for overflows before it counts as not training.
#pragma once

#include <cstdint>

namespace optbench::verify {

// A scale that is halved at each skip comes down from Megatron's initial 2^32 to 1 in 32, and in a
// few more with hysteresis.
inline constexpr int64_t kSkipsToFindScale = 40;

inline bool are_too_many_skips(int64_t skips, int64_t steps) {
  return skips > kSkipsToFindScale && skips > steps / 2;
}

}  // namespace optbench::verify
