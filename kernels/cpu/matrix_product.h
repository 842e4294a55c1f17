// The ordered product on a CPU, compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "kernels/matrix_product.h"

namespace optbench::kernels::cpu {

// The largest side of a tile, and how many terms of its sums are taken in one block. A tile's sums
// and a block of both operands then fit in 512 KiB of L2 cache.
inline constexpr int64_t kProductSide = 192;
inline constexpr int64_t kProductDepth = 192;

// A panel has room for two more, or else all panels would start in the same few sets of the cache.
inline constexpr int64_t kPanelDepth = kProductDepth + 2;

// What one thread needs. Past a matrix's edge it keeps old values, whose sums are never stored.
struct alignas(64) ProductScratch {
  float sums[kProductSide * kProductSide];
  float left[2 * kProductSide * kPanelDepth];
  float right[kPanelDepth * kProductSide];
};

// Computes one of tile_count(work, side) tiles, and if the result is symmetric its mirror image.
using MultiplyTile = void (*)(const MatrixProduct& work, int64_t side, int64_t tile,
                              ProductScratch& scratch);

// `index` is a target's place in Highway's dispatch tables.
MultiplyTile multiply_tile_at(size_t index);

}  // namespace optbench::kernels::cpu
