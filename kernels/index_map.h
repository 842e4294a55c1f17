#pragma once

#include <cstdint>

#include "kernels/host_device.h"

namespace optbench::kernels {

// Where an array's elements lie in the logical tensor that it is a piece of: it holds `run` of
// every `stride`, from `base` on, and starts at the `first` of those. The default is the identity.
struct IndexMap {
  int64_t stride = INT64_MAX;
  int64_t base = 0;
  int64_t run = INT64_MAX;
  int64_t first = 0;
};

struct LogicalIndex {
  int64_t index;
  int64_t contiguous;  // how many elements follow one another from there
};

OPTBENCH_INLINE LogicalIndex locate(const IndexMap& map, int64_t element) {
  const int64_t at = map.first + element;
  // Most arrays are one run, and a 64-bit division is slow.
  const int64_t runs = at < map.run ? 0 : at / map.run;
  const int64_t within = at - runs * map.run;
  return {runs * map.stride + map.base + within, map.run - within};
}

}  // namespace optbench::kernels
