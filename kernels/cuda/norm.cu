// The exact gradient norm. Atomics add in any order, but the norm does not depend on the order.
#include "kernels/cuda/conversions.cuh"
#include "kernels/cuda/launch.h"

namespace optbench::kernels::cuda {
namespace {

constexpr uint32_t kNormWarps = kThreads / kWarp;
// Enough blocks to fill any current GPU about twice over; each warp strides over the chunks.
constexpr uint32_t kMostNormBlocks = 2048;
// Fewer for the exact sum, since every step pays for their start. A block's digits overflow only
// after 2^32 additions, which takes 2^41 gradients.
constexpr uint32_t kMostExactBlocks = 512;

// A warp gets at least two chunks, which halves the atomics of a small model.
uint32_t norm_blocks(const ChunkList& work) {
  return lesser((work.count + 2 * kNormWarps - 1) / (2 * kNormWarps), kMostNormBlocks);
}

uint32_t exact_blocks(const ChunkList& work) { return lesser(norm_blocks(work), kMostExactBlocks); }

// Calls `visit` on this lane's share of `length` gradients, which are at most a chunk. A sum may
// take them in any order. So those between the first and the last multiple of 16 bytes are loaded
// as quads, whatever the array's alignment, and the few outside are loaded one to a lane.
template <Codec kCodec, class Visit>
__device__ __forceinline__ void visit_codes(const CodeOf<kCodec>* codes, int length, Visit visit) {
  constexpr int kPerQuad = sizeof(uint4) / sizeof *codes;
  constexpr int kQuadsPerLane = kChunkLength / kWarp / kPerQuad;
  const auto to_boundary = -reinterpret_cast<uintptr_t>(codes) % sizeof(uint4) / sizeof *codes;
  const int head = lesser(static_cast<int>(to_boundary), length);
  const int quads = (length - head) / kPerQuad;
  const int loose = lane_index() + (lane_index() < head ? 0 : quads * kPerQuad);
  const auto* own_quads = reinterpret_cast<const uint4*>(codes + head) + lane_index();
  const auto is_present = [&](int quad) { return quad * kWarp + lane_index() < quads; };

  Packet packets[kQuadsPerLane] = {};
  OPTBENCH_UNROLL
  for (int quad = 0; quad < kQuadsPerLane; ++quad) {
    if (is_present(quad)) packets[quad].take(__ldca(own_quads + quad * kWarp));
  }
  if (loose < length) visit(decode(kCodec, codes[loose]));
  OPTBENCH_UNROLL
  for (int quad = 0; quad < kQuadsPerLane; ++quad) {
    if (!is_present(quad)) break;
    OPTBENCH_UNROLL
    for (int i = 0; i < kPerQuad; ++i)
      visit(decode(kCodec, packets[quad].template get<CodeOf<kCodec>>(i)));
  }
}

// Calls visit(tag of their codec, gradients, how many) for each of this warp's chunks.
template <class Visit>
__device__ __forceinline__ void for_each_chunk(const ChunkList& work, Visit visit) {
  OPTBENCH_KEEP_LOOP
  for (uint32_t index = warp_index(kThreads); index < work.count; index += gridDim.x * kNormWarps) {
    const Chunk chunk = work.chunks[index];
    const TensorWork& tensor = work.tensors[chunk.tensor];
    const Codec codec = tensor.formats.grad;
    const void* grad = work.inputs[chunk.tensor].grad;
    const int64_t first = chunk.index * kChunkLength;
    const auto length = static_cast<int>(lesser(int64_t{kChunkLength}, tensor.length - first));
    if (grad == nullptr) continue;
    if (codec == Codec::fp32) {
      visit(CodecTag<Codec::fp32>(), static_cast<const uint32_t*>(grad) + first, length);
    } else if (codec == Codec::bf16) {
      visit(CodecTag<Codec::bf16>(), static_cast<const uint16_t*>(grad) + first, length);
    } else {
      visit(CodecTag<Codec::fp16>(), static_cast<const uint16_t*>(grad) + first, length);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 4)
    rounded_sum_kernel(const ChunkList work, NormScratch* scratch) {
  __shared__ double warp_sums[kNormWarps];
  double sum = 0;
  int zeros = 0;
  for_each_chunk(work, [&](auto tag, const auto* codes, int length) {
    visit_codes<decltype(tag)::value>(codes, length, [&](float value) {
      sum = fma(double{value}, double{value}, sum);
      zeros += value == 0 ? 1 : 0;
    });
  });
  sum = sum_over_warp(sum);
  const auto warp_zeros = sum_over_warp<unsigned long long>(zeros);
  if (threadIdx.x % kWarp == 0 && warp_zeros != 0) atomicAdd(&scratch->zeros, warp_zeros);
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (uint32_t warp = 1; warp < kNormWarps; ++warp) sum += warp_sums[warp];
    atomicAdd(&scratch->rounded_sum, sum);
  }
}

// This kernel is always queued, so that the host need not wait. It almost always exits at once.
__global__ void __launch_bounds__(kThreads, 4)
    exact_sum_kernel(const ChunkList work, bool always, int64_t depth, double loss_scale,
                     NormScratch* scratch) {
  __shared__ ExactSum block_sum;
  if (!always && !needs_exact_sum(scratch->rounded_sum, depth, loss_scale)) return;
  if (threadIdx.x < kExactDigits) block_sum.digit[threadIdx.x] = 0;
  __syncthreads();
  for_each_chunk(work, [&](auto tag, const auto* codes, int length) {
    OPTBENCH_KEEP_LOOP
    for (int at = lane_index(); at < length; at += kWarp) {
      const SquareDigits square = square_digits(decode(decltype(tag)::value, codes[at]));
      OPTBENCH_UNROLL
      for (int i = 0; i < 3; ++i) {
        const unsigned long long digit = square.digit[i];
        if (digit != 0) atomicAdd(&block_sum.digit[square.first + i], digit);
      }
    }
  });
  __syncthreads();
  if (threadIdx.x == 0) propagate_carries(block_sum);
  __syncthreads();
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
  const uint32_t blocks = norm_blocks(work);
  // A lane has its share of a chunk's quads, and one gradient outside them.
  constexpr int64_t kPerChunk = kChunkLength / kWarp + 1;
  // Additions in a lane, then in its warp and its block, then over the blocks.
  return (work.count / greater(blocks * kNormWarps, 1U) + 1) * kPerChunk + kThreads + blocks;
}

cudaError_t launch_sum(const ChunkList& work, bool exact, NormScratch* scratch,
                       cudaStream_t stream) {
  const cudaError_t status = cudaMemsetAsync(scratch, 0, sizeof *scratch, stream);
  if (status != cudaSuccess) return status;
  return exact ? launch(&exact_sum_kernel, exact_blocks(work), kThreads, stream, work, true,
                        int64_t{0}, 1.0, scratch)
               : launch(&rounded_sum_kernel, norm_blocks(work), kThreads, stream, work, scratch);
}

cudaError_t launch_norm(const ChunkList& work, const NormRequest& request, NormScratch* scratch,
                        StepOutcome* outcome, cudaStream_t stream) {
  const int64_t depth = depth_of_sum(work);
  if (request.measure) {
    cudaError_t status = launch_sum(work, false, scratch, stream);
    if (status != cudaSuccess) return status;
    status = launch(&exact_sum_kernel, exact_blocks(work), kThreads, stream, work, false, depth,
                    request.loss_scale, scratch);
    if (status != cudaSuccess) return status;
  }
  return launch(&decide_kernel, 1, 1, stream, depth, request, scratch, outcome);
}

}  // namespace optbench::kernels::cuda
