// A product of bf16 matrices with fp32 sums, as the Newton-Schulz iteration needs it.
#pragma once

#include <cstdint>

#include "kernels/codecs.h"

namespace optbench::kernels {

enum class Gemm : uint8_t {
  // Each sum starts at +0 and takes its terms in the order of their index, each by a fused
  // multiply-add. So the bits are the same on every instruction set and back end.
  ordered,
  // OpenBLAS or cuBLAS, which sum in an order of their own.
  native
};

// result = product_factor * (left right) + addend_factor * addend. All four are dense, row-major
// arrays of bf16 codes, and `result` overlaps none of the others.
struct MatrixProduct {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;               // at least 1
  const uint16_t* left = nullptr;  // rows x depth, or if transposed depth x rows
  bool left_is_transposed = false;
  const uint16_t* right = nullptr;   // depth x columns
  const uint16_t* addend = nullptr;  // rows x columns, or null
  uint16_t* result = nullptr;        // rows x columns
  float product_factor = 1;
  float addend_factor = 0;
  // The caller knows that the result is symmetric, so one triangle may be copied from the other.
  bool is_symmetric = false;
  Gemm gemm = Gemm::ordered;
};

// Not encode_nearest, since the GPU's conversion gives a NaN another code than the host's does.
OPTBENCH_INLINE uint16_t portable_bf16(float value) {
  const uint32_t bits = bits_with_one_nan(value);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

// Element `index` of the result, from its sum. Each operation rounds to fp32; none is fused.
OPTBENCH_INLINE uint16_t finished_sum(const MatrixProduct& work, float sum, int64_t index) {
  const float product = work.product_factor * sum;
  if (work.addend == nullptr) return portable_bf16(product);
  return portable_bf16(product + work.addend_factor * decode(Codec::bf16, work.addend[index]));
}

struct TilePlace {
  int64_t row;
  int64_t column;
};

// Tiles are numbered row by row. A symmetric result has only those on and below the diagonal.
OPTBENCH_INLINE int64_t tile_count(const MatrixProduct& work, int64_t side) {
  const int64_t across = (work.columns + side - 1) / side;
  return work.is_symmetric ? across * (across + 1) / 2 : (work.rows + side - 1) / side * across;
}

// The first element of a tile.
OPTBENCH_INLINE TilePlace tile_place(const MatrixProduct& work, int64_t side, int64_t tile) {
  if (!work.is_symmetric) {
    const int64_t across = (work.columns + side - 1) / side;
    return {tile / across * side, tile % across * side};
  }
  int64_t row = 0;
  while (tile > row) tile -= ++row;
  return {row * side, tile * side};
}

}  // namespace optbench::kernels
