#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "lib/bench/traffic.h"

namespace optbench::bench {

// A cache line of the narrowest stream.
inline constexpr int64_t kWalkUnit = 64;

// Moves elements [begin, end) of each stream, with one operation on a vector. Both are multiples of
// the unit, and `arrays` are aligned to it. What is only written goes around the caches.
void walk_streams(const Pass& pass, std::span<std::byte* const> arrays, int64_t begin, int64_t end);

}  // namespace optbench::bench
