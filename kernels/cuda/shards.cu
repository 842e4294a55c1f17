// What a distributed step does between its collectives: sums of gradients, and FP8 casts of pieces.
#include "kernels/codecs.h"
#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/launch.h"

namespace optbench::kernels::cuda {
namespace {

constexpr int64_t kMostBlocks = 4096;

uint32_t blocks_for(int64_t count) {
  return static_cast<uint32_t>(lesser(kMostBlocks, (count + kThreads - 1) / kThreads));
}

template <class Visit>
__device__ __forceinline__ void for_each_index(int64_t count, Visit visit) {
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count;
       i += int64_t{gridDim.x} * kThreads) {
    visit(i);
  }
}

template <class Code>
__global__ void __launch_bounds__(kThreads) accumulate_kernel(const Accumulation work) {
  for_each_index(work.length, [&](int64_t i) {
    Code& code = static_cast<Code*>(work.sums)[i];
    float sum = decode(work.codec, code);
    if (work.addends != nullptr)
      sum += decode(work.codec, static_cast<const Code*>(work.addends)[i]);
    code = static_cast<Code>(encode_nearest(work.codec, sum * work.factor));
  });
}

__global__ void __launch_bounds__(kThreads) measure_shard_kernel(const ShardCast work) {
  for_each_index(work.length, [&](int64_t i) {
    const uint32_t magnitude = magnitude_bits_unless_nan(value_to_cast(work.matrix, i));
    uint32_t* block = block_at(work, locate(work.map, i).index);
    // A maximum only rises, so a stale read costs no more than a needless atomic.
    if (magnitude > *block) atomicMax(block, magnitude);
  });
}

__global__ void __launch_bounds__(kThreads)
    scale_shard_kernel(const ShardCast work, ShardPass pass) {
  for_each_index(work.blocks, [&](int64_t block) { scale_block(work, pass, block); });
}

__global__ void __launch_bounds__(kThreads) quantise_shard_kernel(const ShardCast work) {
  for_each_index(work.length, [&](int64_t i) {
    quantise_element(work, i, *block_at(work, locate(work.map, i).index));
  });
}

}  // namespace

cudaError_t launch_accumulation(const Accumulation& work, cudaStream_t stream) {
  return launch(
      work.codec == Codec::fp32 ? &accumulate_kernel<uint32_t> : &accumulate_kernel<uint16_t>,
      blocks_for(work.length), kThreads, stream, work);
}

cudaError_t launch_shard_cast(const ShardCast& work, ShardPass pass, cudaStream_t stream) {
  if (pass == ShardPass::scale || pass == ShardPass::remember)
    return launch(&scale_shard_kernel, blocks_for(work.blocks), kThreads, stream, work, pass);
  return launch(pass == ShardPass::measure ? &measure_shard_kernel : &quantise_shard_kernel,
                blocks_for(work.length), kThreads, stream, work);
}

}  // namespace optbench::kernels::cuda
