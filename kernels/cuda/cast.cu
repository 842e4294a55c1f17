// The FP8 cast: one thread block per patch, any number of matrices per launch.
#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/packet.cuh"

namespace optbench::kernels::cuda {
namespace {

constexpr int kCastWidth = 16;
constexpr int kLanesPerRow = kPatchSide / kCastWidth;
constexpr int kRowsAtOnce = kThreads / kLanesPerRow;
constexpr int kPasses = kPatchSide / kRowsAtOnce;

// A thread's share of a patch, rounded to bf16. It stays in registers until its scale is known.
struct Share {
  int64_t first_row;
  int64_t column;
  bool aligned;
  float value[kPasses][kCastWidth];

  __device__ __forceinline__ int64_t row(int pass) const { return first_row + pass * kRowsAtOnce; }

  __device__ __forceinline__ Run run(const CastWork& work, int pass) const {
    const int64_t start = row(pass) * work.columns;
    return run_at<kCastWidth>(start + column, row(pass) < work.rows ? start + work.columns : 0,
                              aligned);
  }

  __device__ __forceinline__ uint32_t amax(int pass) const {
    uint32_t bits = 0;
    OPTBENCH_UNROLL
    for (const float x : value[pass]) bits = greater(bits, magnitude_bits_unless_nan(x));
    return bits;
  }
};

__device__ __forceinline__ void load_share(const CastWork& work, uint32_t patch, Share& share) {
  const auto across = static_cast<uint32_t>(patches_along(work.columns));
  share.first_row = patch / across * kPatchSide + threadIdx.x / kLanesPerRow;
  share.column = patch % across * kPatchSide + threadIdx.x % kLanesPerRow * kCastWidth;
  share.aligned = work.columns % kCastWidth == 0 && is_aligned(work.codes);
  OPTBENCH_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const Run run = share.run(work, pass);
    Packet<kCastWidth> packet{};
    load_packet(work.master_codec, work.master.codes, run, packet);
    decode_packet(work.master_codec, packet, 1, share.value[pass]);
    OPTBENCH_UNROLL
    for (int i = 0; i < kCastWidth; ++i) {
      float& x = share.value[pass][i];
      // The master's blocks run over the flattened matrix, so a row may straddle them.
      if (is_scaled(work.master_codec) && i < run.count)
        x *= work.master.scales[(run.first + i) >> work.master_block_shift];
      x = decode(Codec::bf16, encode_nearest(Codec::bf16, x));
    }
  }
}

// Every thread of the block must call this exactly once, because it synchronises them.
__device__ __forceinline__ uint32_t patch_amax(const Share& share) {
  __shared__ uint32_t warp_maxima[kThreads / kWarp];
  uint32_t amax = 0;
  OPTBENCH_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) amax = greater(amax, share.amax(pass));
  amax = max_over_lanes(amax, kWarp);
  if (threadIdx.x % kWarp == 0) warp_maxima[threadIdx.x / kWarp] = amax;
  __syncthreads();
  for (const uint32_t other : warp_maxima) amax = greater(amax, other);
  return amax;
}

__device__ __forceinline__ bool is_due(const CastArguments& arguments, const CastWork& work) {
  if (arguments.outcome == nullptr) return true;
  return !arguments.outcome->skipped && arguments.inputs[work.tensor].grad != nullptr;
}

__global__ void __launch_bounds__(kThreads) measure_patch_kernel(const CastArguments arguments) {
  const Chunk patch = arguments.patches[blockIdx.x];
  const CastWork& work = arguments.casts[patch.tensor];
  if (work.scaling != CastScaling::tensorwise || !is_due(arguments, work)) return;
  Share share;
  load_share(work, patch.index, share);
  const uint32_t amax = patch_amax(share);
  if (threadIdx.x == 0) atomicMax(&arguments.amax_bits[patch.tensor], amax);
}

__global__ void __launch_bounds__(kThreads, 1) cast_patch_kernel(const CastArguments arguments) {
  const Chunk patch = arguments.patches[blockIdx.x];
  const CastWork& work = arguments.casts[patch.tensor];
  if (!is_due(arguments, work)) return;
  Share share;
  load_share(work, patch.index, share);
  const bool by_row = work.scaling == CastScaling::row_128 || work.scaling == CastScaling::mx_32;
  const bool whole = covers_matrix(work.scaling);
  float multiplier = 0;
  if (!by_row) {
    const uint32_t amax = work.scaling == CastScaling::tensorwise
                              ? arguments.amax_bits[patch.tensor]
                              : patch_amax(share);
    if (work.scaling == CastScaling::delayed && threadIdx.x == 0)
      atomicMax(&arguments.amax_bits[patch.tensor], amax);
    multiplier = block_multiplier(work, amax, scale_index(work, share.first_row, share.column),
                                  threadIdx.x == 0 && (!whole || patch.index == 0));
  }
  const auto lanes = static_cast<int>(block_columns(work.scaling) / kCastWidth);
  OPTBENCH_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const Run run = share.run(work, pass);
    if (by_row) {
      multiplier = block_multiplier(work, max_over_lanes(share.amax(pass), lanes),
                                    scale_index(work, share.row(pass), share.column),
                                    run.count > 0 && (threadIdx.x & (lanes - 1)) == 0);
    }
    store_packet<kCastWidth>(Codec::scaled_fp8, work.codes, run, [&](Codec as, int i) {
      return encode_nearest(as, share.value[pass][i] * multiplier);
    });
  }
}

__global__ void advance_scales_kernel(const CastArguments arguments) {
  const CastWork& work = arguments.casts[blockIdx.x];
  if (work.scaling == CastScaling::delayed && is_due(arguments, work))
    advance_delayed_scale(work, arguments.amax_bits[blockIdx.x]);
}

}  // namespace

cudaError_t launch_casts(const CastArguments& arguments, cudaStream_t stream) {
  cudaError_t status =
      cudaMemsetAsync(arguments.amax_bits, 0, arguments.cast_count * sizeof(uint32_t), stream);
  if (status != cudaSuccess) return status;
  status = launch(&measure_patch_kernel, arguments.any_tensorwise ? arguments.patch_count : 0,
                  kThreads, stream, arguments);
  if (status != cudaSuccess) return status;
  status = launch(&cast_patch_kernel, arguments.patch_count, kThreads, stream, arguments);
  if (status != cudaSuccess) return status;
  return launch(&advance_scales_kernel, arguments.any_delayed ? arguments.cast_count : 0, 1, stream,
                arguments);
}

}  // namespace optbench::kernels::cuda
