// The exact gradient norm. Atomics add in any order, but the norm does not depend on the order.
#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/packet.cuh"

namespace optbench::kernels::cuda {
namespace {

constexpr int kNormWidth = 8;
// Enough blocks to fill any current GPU twice over; each block strides over the chunks.
constexpr uint32_t kMaxBlocks = 2048;

// Calls `visit` on this thread's gradients in a chunk, and on zeros past the tensor's end. Returns
// how many of the values were such padding.
template <class Visit>
__device__ __forceinline__ int visit_gradients(const ChunkList& work, uint32_t index, Visit visit) {
  constexpr int kTiles = kChunkLength / (int64_t{kThreads} * kNormWidth);
  const Chunk chunk = work.chunks[index];
  const TensorWork& tensor = work.tensors[chunk.tensor];
  const Codec codec = tensor.formats.grad;
  const void* grad = work.inputs[chunk.tensor].grad;
  if (grad == nullptr) return 0;
  int padding = 0;
  Packet<kNormWidth> packets[kTiles] = {};
  OPTBENCH_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) {
    const int64_t first =
        chunk.index * kChunkLength + (int64_t{tile} * kThreads + threadIdx.x) * kNormWidth;
    const Run run = run_at<kNormWidth>(first, tensor.length, is_aligned(grad));
    load_packet(codec, grad, run, packets[tile]);
    padding += kNormWidth - run.count;
  }
  OPTBENCH_UNROLL
  for (const Packet<kNormWidth>& packet : packets) {
    float values[kNormWidth];
    decode_packet(codec, packet, 1, values);
    OPTBENCH_UNROLL
    for (const float value : values) visit(value);
  }
  return padding;
}

__global__ void __launch_bounds__(kThreads)
    rounded_sum_kernel(const ChunkList work, NormScratch* scratch) {
  __shared__ double warp_sums[kThreads / kWarp];
  double sum = 0;
  int zeros = 0;
  for (uint32_t index = blockIdx.x; index < work.count; index += gridDim.x) {
    const int padding = visit_gradients(work, index, [&](float value) {
      sum = fma(double{value}, double{value}, sum);
      zeros += value == 0 ? 1 : 0;
    });
    zeros -= padding;
  }
  sum = sum_over_warp(sum);
  const auto warp_zeros = sum_over_warp<unsigned long long>(zeros);
  if (threadIdx.x % kWarp == 0 && warp_zeros != 0) atomicAdd(&scratch->zeros, warp_zeros);
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / kWarp; ++warp) sum += warp_sums[warp];
    atomicAdd(&scratch->rounded_sum, sum);
  }
}

// This kernel is always queued, so that the host need not wait. It almost always exits at once.
__global__ void __launch_bounds__(kThreads)
    exact_sum_kernel(const ChunkList work, bool always, int64_t depth, double loss_scale,
                     NormScratch* scratch) {
  __shared__ ExactSum block_sum;
  if (!always && !needs_exact_sum(scratch->rounded_sum, depth, loss_scale)) return;
  if (threadIdx.x < kExactDigits) block_sum.digit[threadIdx.x] = 0;
  __syncthreads();
  for (uint32_t index = blockIdx.x; index < work.count; index += gridDim.x) {
    visit_gradients(work, index, [&](float value) {
      const SquareDigits square = square_digits(value);
      OPTBENCH_UNROLL
      for (int i = 0; i < 3; ++i) {
        const unsigned long long digit = square.digit[i];
        if (digit != 0) atomicAdd(&block_sum.digit[square.first + i], digit);
      }
    });
    __syncthreads();
    if (threadIdx.x == 0) propagate_carries(block_sum);
    __syncthreads();
  }
  if (threadIdx.x < kExactDigits) {
    atomicAdd(&scratch->exact_sum.digit[threadIdx.x], block_sum.digit[threadIdx.x]);
  }
}

__global__ void decide_kernel(int64_t depth, const NormRequest request, NormScratch* scratch,
                              StepOutcome* outcome) {
  if (!request.measure) {
    *outcome = decide_step(request.sum_of_squares, request);
    return;
  }
  const bool exact = needs_exact_sum(scratch->rounded_sum, depth, request.loss_scale);
  *outcome =
      decide_step(exact ? round_to_double(scratch->exact_sum) : scratch->rounded_sum, request);
  outcome->summed_exactly = exact;
  outcome->zeros = static_cast<int64_t>(scratch->zeros);
}

}  // namespace

int64_t depth_of_sum(const ChunkList& work) {
  const uint32_t blocks = lesser(work.count, kMaxBlocks);
  // Additions in a thread, then in its block, then over the blocks.
  return (work.count / greater(blocks, 1U) + 1) * (kChunkLength / kThreads) + kThreads + blocks;
}

cudaError_t launch_sum(const ChunkList& work, bool exact, NormScratch* scratch,
                       cudaStream_t stream) {
  const uint32_t blocks = lesser(work.count, kMaxBlocks);
  const cudaError_t status = cudaMemsetAsync(scratch, 0, sizeof *scratch, stream);
  if (status != cudaSuccess) return status;
  return exact ? launch(&exact_sum_kernel, blocks, kThreads, stream, work, true, int64_t{0}, 1.0,
                        scratch)
               : launch(&rounded_sum_kernel, blocks, kThreads, stream, work, scratch);
}

cudaError_t launch_norm(const ChunkList& work, const NormRequest& request, NormScratch* scratch,
                        StepOutcome* outcome, cudaStream_t stream) {
  const int64_t depth = depth_of_sum(work);
  if (request.measure) {
    cudaError_t status = launch_sum(work, false, scratch, stream);
    if (status != cudaSuccess) return status;
    status = launch(&exact_sum_kernel, lesser(work.count, kMaxBlocks), kThreads, stream, work,
                    false, depth, request.loss_scale, scratch);
    if (status != cudaSuccess) return status;
  }
  return launch(&decide_kernel, 1, 1, stream, depth, request, scratch, outcome);
}

}  // namespace optbench::kernels::cuda
