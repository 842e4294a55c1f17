// The passes that take an fp32 matrix into the Newton-Schulz iteration's bf16 copy, and back.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/matrix_product.h"

namespace optbench::kernels {

// The square of element i is added, in double and in order, to lane i % kSquareLanes. The upper
// half of the lanes is then added to the lower half until one is left.
inline constexpr int kSquareLanes = 4096;

enum class MatrixPass : uint8_t {
  measure,    // squares[0] = the sum of the values' squares
  normalise,  // codes = values / max(sqrt(squares[0]), least_norm)
  widen       // values = codes
};

struct MatrixCast {
  int64_t rows = 0;
  int64_t columns = 0;
  float* values = nullptr;    // rows x columns
  uint16_t* codes = nullptr;  // in bf16: rows x columns, or if transposed columns x rows
  bool is_transposed = false;
  double* squares = nullptr;  // kSquareLanes of them
  float least_norm = 0;
};

// A NaN norm stays NaN.
OPTBENCH_INLINE float divisor_of(const MatrixCast& work) {
  return greater(static_cast<float>(sqrt(work.squares[0])), work.least_norm);
}

OPTBENCH_INLINE int64_t code_index(const MatrixCast& work, int64_t row, int64_t column) {
  return work.is_transposed ? column * work.rows + row : row * work.columns + column;
}

}  // namespace optbench::kernels
