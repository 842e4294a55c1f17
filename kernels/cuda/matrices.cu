// The ordered product, and the passes around it. Tensor cores are not used: they align and truncate
// a group of terms together, which gives other bits than one fused multiply-add for each.
#include <cmath>

#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/launch.h"

namespace optbench::kernels::cuda {
namespace {

// A block has a square tile of the result, and each thread a square patch of that.
constexpr int kTileSide = 64;
constexpr int kPatchSums = 4;
constexpr int kPatchesAcross = kTileSide / kPatchSums;
static_assert(kPatchesAcross * kPatchesAcross == kThreads);
// The terms that are in shared memory at once. Each thread brings a quad of each operand.
constexpr int kStageDepth = 16;
static_assert(kStageDepth * kTileSide == kPatchSums * kThreads);

struct alignas(16) Quad {
  float of[kPatchSums];
};

// The extra quad spreads the stores of a left operand that is not transposed over the banks.
using TermStage = Quad[kStageDepth][kPatchesAcross + 1];

// Four adjacent elements of a row-major matrix. What lies outside it is `padding`.
__device__ __forceinline__ Quad quad_at(const uint16_t* matrix, int64_t rows, int64_t columns,
                                        int64_t row, int64_t column, uint32_t padding) {
  Quad quad;
  const int64_t present = row < rows ? columns - column : 0;
  OPTBENCH_UNROLL
  for (int i = 0; i < kPatchSums; ++i)
    quad.of[i] = decode(Codec::bf16, i < present ? matrix[row * columns + column + i] : padding);
  return quad;
}

// The terms past the last are -0 * +0. Adding +0 instead would change a sum that is -0.
constexpr uint32_t kLeftPadding = 0x8000;

__device__ __forceinline__ void add_stage(const TermStage& lefts, const TermStage& rights, int down,
                                          int across, Quad (&sums)[kPatchSums]) {
  OPTBENCH_UNROLL
  for (int k = 0; k < kStageDepth; ++k) {
    const Quad left = lefts[k][down];
    const Quad right = rights[k][across];
    OPTBENCH_UNROLL
    for (int i = 0; i < kPatchSums * kPatchSums; ++i) {
      float& sum = sums[i / kPatchSums].of[i % kPatchSums];
      sum = fmaf(left.of[i / kPatchSums], right.of[i % kPatchSums], sum);
    }
  }
}

__device__ __forceinline__ void store_patch(const MatrixProduct& work, TilePlace patch,
                                            const Quad (&sums)[kPatchSums]) {
  OPTBENCH_UNROLL
  for (int i = 0; i < kPatchSums * kPatchSums; ++i) {
    const int64_t row = patch.row + i / kPatchSums;
    const int64_t column = patch.column + i % kPatchSums;
    if (row >= work.rows || column >= (work.is_symmetric ? row + 1 : work.columns)) continue;
    const int64_t index = row * work.columns + column;
    const uint16_t code = finished_sum(work, sums[i / kPatchSums].of[i % kPatchSums], index);
    work.result[index] = code;
    if (work.is_symmetric) work.result[column * work.columns + row] = code;
  }
}

template <bool kTransposed>
__global__ void __launch_bounds__(kThreads) product_kernel(const MatrixProduct work) {
  __shared__ TermStage lefts;
  __shared__ TermStage rights;
  const TilePlace tile = tile_place(work, kTileSide, blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  const int down = thread / kPatchesAcross;
  const int across = thread % kPatchesAcross;
  const TilePlace patch{tile.row + down * kPatchSums, tile.column + across * kPatchSums};
  // Where the left operand is not transposed, a thread's quad is four terms of one row.
  const int left_row = thread / (kStageDepth / kPatchSums);
  const int left_term = thread % (kStageDepth / kPatchSums) * kPatchSums;
  const auto left_at = [&](int64_t k) {
    return kTransposed ? quad_at(work.left, work.depth, work.rows, k + down,
                                 tile.row + across * kPatchSums, kLeftPadding)
                       : quad_at(work.left, work.rows, work.depth, tile.row + left_row,
                                 k + left_term, kLeftPadding);
  };
  const auto right_at = [&](int64_t k) {
    return quad_at(work.right, work.depth, work.columns, k + down, patch.column, 0);
  };

  Quad sums[kPatchSums] = {};
  Quad left = left_at(0);
  Quad right = right_at(0);
  for (int64_t k = 0; k < work.depth; k += kStageDepth) {
    rights[down][across] = right;
    if constexpr (kTransposed) {
      lefts[down][across] = left;
    } else {
      OPTBENCH_UNROLL
      for (int i = 0; i < kPatchSums; ++i)
        lefts[left_term + i][left_row / kPatchSums].of[left_row % kPatchSums] = left.of[i];
    }
    __syncthreads();
    // The next stage's loads are under way while this one is summed.
    left = left_at(k + kStageDepth);
    right = right_at(k + kStageDepth);
    if (patch.row < work.rows && patch.column < work.columns)
      add_stage(lefts, rights, down, across, sums);
    __syncthreads();
  }
  store_patch(work, patch, sums);
}

// One thread for each lane that gets a term.
__global__ void __launch_bounds__(kThreads) square_lanes_kernel(const MatrixCast work) {
  const int64_t lane = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  double sum = 0;
  for (int64_t i = lane; i < work.rows * work.columns; i += kSquareLanes) {
    const double value = work.values[i];
    sum += value * value;
  }
  work.squares[lane] = sum;
}

// One block. The lanes from `lanes` on were not written, and count as zero.
__global__ void __launch_bounds__(kThreads) fold_lanes_kernel(double* squares, int lanes) {
  for (int half = kSquareLanes / 2; half > 0; half /= 2) {
    if (half >= lanes) continue;
    for (int i = static_cast<int>(threadIdx.x); i < lesser(half, lanes - half); i += kThreads)
      squares[i] += squares[half + i];
    __syncthreads();
  }
}

// A block takes a square of 16 x 16, so that it uses whole 32-byte sectors of a transposed matrix.
constexpr int kCastSide = 16;
static_assert(kCastSide * kCastSide == kThreads);

template <MatrixPass kPass>
__global__ void __launch_bounds__(kThreads)
    cast_matrix_kernel(const MatrixCast work, uint32_t squares_across) {
  const int64_t row = int64_t{blockIdx.x / squares_across} * kCastSide + threadIdx.x / kCastSide;
  const int64_t column = int64_t{blockIdx.x % squares_across} * kCastSide + threadIdx.x % kCastSide;
  if (row >= work.rows || column >= work.columns) return;
  float& value = work.values[row * work.columns + column];
  uint16_t& code = work.codes[code_index(work, row, column)];
  if constexpr (kPass == MatrixPass::normalise) {
    code = portable_bf16(value / divisor_of(work));
  } else {
    value = decode(Codec::bf16, code);
  }
}

}  // namespace

cudaError_t launch_product(const MatrixProduct& work, cudaStream_t stream) {
  return launch(work.left_is_transposed ? &product_kernel<true> : &product_kernel<false>,
                static_cast<uint32_t>(tile_count(work, kTileSide)), kThreads, stream, work);
}

cudaError_t launch_matrix_cast(const MatrixCast& work, MatrixPass pass, cudaStream_t stream) {
  if (pass == MatrixPass::measure) {
    const auto lanes = static_cast<int>(lesser(work.rows * work.columns, int64_t{kSquareLanes}));
    const auto blocks = static_cast<uint32_t>(greater(1, (lanes + kThreads - 1) / kThreads));
    const cudaError_t status = launch(&square_lanes_kernel, blocks, kThreads, stream, work);
    if (status != cudaSuccess) return status;
    return launch(&fold_lanes_kernel, 1, kThreads, stream, work.squares, lanes);
  }
  const auto down = static_cast<uint32_t>((work.rows + kCastSide - 1) / kCastSide);
  const auto across = static_cast<uint32_t>((work.columns + kCastSide - 1) / kCastSide);
  return launch(pass == MatrixPass::normalise ? &cast_matrix_kernel<MatrixPass::normalise>
                                              : &cast_matrix_kernel<MatrixPass::widen>,
                down * across, kThreads, stream, work, across);
}

}  // namespace optbench::kernels::cuda
