// A thread block takes a tile of kTileRows by kThreads, and each thread one column of it.
#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/launch.h"

namespace optbench::kernels::cuda {
namespace {

constexpr int64_t kTileRows = 32;
constexpr int64_t kMostTileBlocks = 1 << 16;

struct Tiling {
  int64_t across;  // tiles in a band of rows
  int64_t bands;   // in a matrix
  int64_t count;
};

__device__ __forceinline__ double square_at(const LineSums& work, int64_t matrix, int64_t row,
                                            int64_t column) {
  const int64_t index = row * work.columns + column;
  if (column >= work.columns || index >= work.length) return 0;
  float value = value_at(work.values, index);
  if (const LineDivision& by = work.division; by.quotients != nullptr) {
    value = quotient_of(value, by.scale, by.row_roots[row],
                        by.column_roots[matrix * work.columns + column], by.least);
    by.quotients[index] = value;
  }
  return double{value} * value;
}

__global__ void __launch_bounds__(kThreads) line_sums_kernel(const LineSums work, Tiling tiling) {
  for (int64_t tile = blockIdx.x; tile < tiling.count; tile += gridDim.x) {
    const int64_t column = tile % tiling.across * kThreads + threadIdx.x;
    // A warp that lies wholly past the last column has nothing to add.
    if (column / kWarp * kWarp >= work.columns) continue;
    const int64_t matrix = tile / tiling.across / tiling.bands;
    const int64_t first = matrix * work.rows + tile / tiling.across % tiling.bands * kTileRows;
    const int64_t end = lesser(first + kTileRows, (matrix + 1) * work.rows);
    double down = 0;
    for (int64_t row = first; row < end; ++row) {
      const double square = square_at(work, matrix, row, column);
      down += square;
      const double along = sum_over_warp(square);
      if (threadIdx.x % kWarp == 0) atomicAdd(work.row_sums + row, along);
    }
    if (work.column_sums != nullptr && column < work.columns)
      atomicAdd(work.column_sums + matrix * work.columns + column, down);
  }
}

}  // namespace

cudaError_t launch_line_sums(const LineSums& work, cudaStream_t stream) {
  Tiling tiling{(work.columns + kThreads - 1) / kThreads, (work.rows + kTileRows - 1) / kTileRows,
                0};
  tiling.count = tiling.across * tiling.bands * work.matrices();
  return launch(&line_sums_kernel, static_cast<uint32_t>(lesser(tiling.count, kMostTileBlocks)),
                kThreads, stream, work, tiling);
}

}  // namespace optbench::kernels::cuda
