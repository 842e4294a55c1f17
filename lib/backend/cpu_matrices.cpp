#include "lib/backend/cpu_matrices.h"

#include <algorithm>

#include "lib/backend/openblas.h"
#include "lib/core/shape.h"

namespace optbench::backend {
namespace {

using kernels::MatrixCast;
using kernels::MatrixProduct;

// A block of this side and its transpose stay in the L1 cache.
constexpr int64_t kTransposeSide = 32;

// Calls visit(row, column) for each element.
template <class Visit>
void for_each_in_blocks(ThreadPool& pool, int64_t rows, int64_t columns, const Visit& visit) {
  pool.for_each(static_cast<size_t>(ceil_div(rows, kTransposeSide)), [&](size_t band, size_t) {
    const int64_t top = static_cast<int64_t>(band) * kTransposeSide;
    for (int64_t left = 0; left < columns; left += kTransposeSide) {
      const int64_t right = std::min(columns, left + kTransposeSide);
      for (int64_t row = top; row < std::min(rows, top + kTransposeSide); ++row) {
        for (int64_t column = left; column < right; ++column) visit(row, column);
      }
    }
  });
}

void sum_matrix_squares(const MatrixCast& work) {
  const int64_t count = work.rows * work.columns;
  std::fill_n(work.squares, kernels::kSquareLanes, 0.0);
  for (int64_t first = 0; first < count; first += kernels::kSquareLanes) {
    const int64_t lanes = std::min<int64_t>(kernels::kSquareLanes, count - first);
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const double value = work.values[first + lane];
      work.squares[lane] += value * value;
    }
  }
  for (int half = kernels::kSquareLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) work.squares[lane] += work.squares[half + lane];
  }
}

}  // namespace

void CpuMatrices::prepare(kernels::Gemm gemm, int64_t elements) {
  const std::lock_guard lock(scratch_mutex_);
  if (gemm == kernels::Gemm::ordered) return tiles_.resize(static_cast<size_t>(pool_.threads()));
  load_openblas();
  widened_.resize(std::max(widened_.size(), static_cast<size_t>(3 * elements)));
}

void CpuMatrices::multiply(const MatrixProduct& work) {
  if (work.rows * work.columns == 0) return;
  prepare(work.gemm,
          std::max({work.rows * work.depth, work.depth * work.columns, work.rows * work.columns}));
  const std::lock_guard lock(scratch_mutex_);
  if (work.gemm == kernels::Gemm::ordered) {
    multiply_in_order(work);
  } else {
    multiply_by_openblas(work);
  }
}

void CpuMatrices::multiply_in_order(const MatrixProduct& work) {
  // A smaller tile spends more of its time on widening, but leaves fewer threads idle.
  int64_t side = kernels::cpu::kProductSide;
  while (side > 64 && tile_count(work, side) < 4 * int64_t{pool_.threads() - 1}) side -= 64;
  pool_.for_each(static_cast<size_t>(tile_count(work, side)), [&](size_t tile, size_t thread) {
    kernels_.multiply_tile(work, side, static_cast<int64_t>(tile), tiles_[thread]);
  });
}

// Few builds of OpenBLAS have its bf16 product, so the operands are widened.
void CpuMatrices::multiply_by_openblas(const MatrixProduct& work) {
  float* left = widened_.data();
  float* right = left;
  float* sums = left + work.rows * work.depth;
  widen(work.left, work.rows * work.depth, left);
  const bool is_gram = work.is_symmetric && work.left_is_transposed && work.left == work.right;
  if (!is_gram) {
    right = sums;
    sums += work.depth * work.columns;
    widen(work.right, work.depth * work.columns, right);
  }
  if (is_gram) {
    openblas_lower_gram(work, pool_.threads(), left, sums);
  } else {
    openblas_product(work, pool_.threads(), left, right, sums);
  }
  for_each_in_blocks(pool_, work.rows, work.columns, [&, work](int64_t row, int64_t column) {
    const int64_t index = row * work.columns + column;
    const int64_t source = is_gram && column > row ? column * work.columns + row : index;
    work.result[index] = finished_sum(work, sums[source], index);
  });
}

void CpuMatrices::widen(const uint16_t* codes, int64_t count, float* values) {
  constexpr int64_t kTask = 32768;
  pool_.for_each(static_cast<size_t>(ceil_div(count, kTask)), [&](size_t task, size_t) {
    const int64_t first = static_cast<int64_t>(task) * kTask;
    kernels_.widen(kernels::Codec::bf16, codes + first, std::min(kTask, count - first), 1,
                   values + first);
  });
}

// All arithmetic is inside the pool's tasks, which do not flush subnormals even if the caller does.
void CpuMatrices::cast(const MatrixCast& work, kernels::MatrixPass pass) {
  if (pass == kernels::MatrixPass::measure)
    return pool_.for_each(1, [&](size_t, size_t) { sum_matrix_squares(work); });
  if (pass == kernels::MatrixPass::widen) {
    if (!work.is_transposed) return widen(work.codes, work.rows * work.columns, work.values);
    return for_each_in_blocks(pool_, work.rows, work.columns, [work](int64_t row, int64_t column) {
      work.values[row * work.columns + column] =
          decode(kernels::Codec::bf16, work.codes[code_index(work, row, column)]);
    });
  }
  float divisor = 1;
  pool_.for_each(1, [&](size_t, size_t) { divisor = divisor_of(work); });
  for_each_in_blocks(pool_, work.rows, work.columns, [work, divisor](int64_t row, int64_t column) {
    work.codes[code_index(work, row, column)] =
        kernels::portable_bf16(work.values[row * work.columns + column] / divisor);
  });
}

}  // namespace optbench::backend
