#pragma once

#include <cstdint>

#include "kernels/host_device.h"

namespace optbench::kernels {

// Maps an array's elements into the logical (unsharded) tensor. A shard holds `run` of every
// `stride` elements, from `base` on, and the array starts at the shard's element `first`.
struct IndexMap {
  int64_t stride = INT64_MAX;
  int64_t base = 0;
  int64_t run = INT64_MAX;
  int64_t first = 0;
};

struct LogicalIndex {
  int64_t index;
  int64_t contiguous;  // how many elements, from `index` on, are adjacent in both
};

OPTBENCH_INLINE LogicalIndex locate(const IndexMap& map, int64_t element) {
  const int64_t at = map.first + element;
  // Most arrays are one run, and a 64-bit division is slow.
  const int64_t runs = at < map.run ? 0 : at / map.run;
  const int64_t within = at - runs * map.run;
  return {runs * map.stride + map.base + within, map.run - within};
}

}  // namespace optbench::kernels
