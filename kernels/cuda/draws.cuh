// The draws of kernels/random.h for a lane's groups of a chunk.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/packet.cuh"
#include "kernels/index_map.h"
#include "kernels/random.h"

namespace optbench::kernels::cuda {

// The part of an IndexMap that one chunk covers. It locates an element with no division.
class ChunkMap {
 public:
  ChunkMap() = default;

  __device__ __forceinline__ ChunkMap(const IndexMap& map, int64_t first)
      : gap_(map.stride - map.run) {
    const LogicalIndex start = locate(map, first);
    // A chunk cannot tell a longer run from one of its own length.
    const auto run = static_cast<uint32_t>(lesser(map.run, int64_t{kChunkLength}));
    start_ = start.index;
    phase_ = run - static_cast<uint32_t>(lesser<int64_t>(start.contiguous, run));
    reciprocal_ = ((1U << kFractionBits) + run - 1) / run;
    const int64_t steps = start.contiguous < kChunkLength ? gap_ | run | phase_ : 0;
    keeps_groups_ = ((start_ | steps) & (kGroupLength - 1)) == 0;
  }

  // The index in the logical tensor of the element at `offset` in the chunk.
  __device__ __forceinline__ int64_t index_of(uint32_t offset) const {
    const uint32_t runs = (offset + phase_) * reciprocal_ >> kFractionBits;
    return start_ + offset + runs * gap_;
  }

  // Whether each group of the chunk is an aligned group of the logical tensor too.
  __device__ __forceinline__ bool keeps_groups() const { return keeps_groups_; }

 private:
  // A dividend is below 2 * kChunkLength, and the reciprocal is too large by less than one
  // unit. So their product is too large by less than 1 / kChunkLength, which moves no quotient.
  static constexpr int kFractionBits = 21;
  static_assert(2 * kChunkLength * kChunkLength == 1 << kFractionBits);

  int64_t start_;
  int64_t gap_;  // between two runs
  uint32_t phase_;
  uint32_t reciprocal_;
  bool keeps_groups_;
};

// The position of each group's first pair of elements in the logical tensor, which all states
// share.
template <int kRows>
__device__ __forceinline__ void locate_pairs(const ChunkMap& map, const Group (&groups)[kRows],
                                             int64_t (&pairs)[kRows]) {
  OPTBENCH_UNROLL
  for (int row = 0; row < kRows; ++row) pairs[row] = map.index_of(groups[row].first) >> 1;
}

// Each packet must be zero, and gets its group's draws as 16-bit codes.
template <int kRows>
__device__ __forceinline__ void draw_rows(uint64_t key, const ChunkMap& map,
                                          const Group (&groups)[kRows],
                                          const int64_t (&pairs)[kRows], Packet (&draws)[kRows]) {
  if (map.keeps_groups()) {
    OPTBENCH_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Counter counter = counter_at(key, pairs[row]);
      draws[row].take(uint2{draw_pair(counter, 0), draw_pair(counter, 1)});
    }
    return;
  }
  OPTBENCH_KEEP_LOOP
  for (uint32_t slot = 0; slot < kGroupLength; ++slot) {
    OPTBENCH_UNROLL
    for (int row = 0; row < kRows; ++row)
      draws[row].put(slot, sizeof(uint16_t), draw(key, map.index_of(groups[row].first + slot)));
  }
}

}  // namespace optbench::kernels::cuda
