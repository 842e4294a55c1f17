// What a distributed step does between its collectives: sums of gradients, and FP8 casts of pieces.
#include "kernels/cuda/conversions.cuh"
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

uint32_t blocks_for_groups(int64_t length) {
  return blocks_for((length + kGroupLength - 1) / kGroupLength);
}

// Gives each thread groups of elements. take_group(first) may decline a group by returning false.
// take_one(index) then gets each of its elements, as it does those of a last, short group.
template <class TakeGroup, class TakeOne>
__device__ __forceinline__ void for_each_group(int64_t length, TakeGroup take_group,
                                               TakeOne take_one) {
  for_each_index((length + kGroupLength - 1) / kGroupLength, [&](int64_t group) {
    const int64_t first = group * kGroupLength;
    if (first + kGroupLength <= length && take_group(first)) return;
    OPTBENCH_KEEP_LOOP
    for (int64_t i = first; i < lesser(first + kGroupLength, length); ++i) take_one(i);
  });
}

template <Codec kCodec>
__global__ void __launch_bounds__(kThreads) accumulate_kernel(const Accumulation work) {
  using Code = CodeOf<kCodec>;
  auto* const sums = static_cast<Code*>(work.sums);
  const auto* const addends = static_cast<const Code*>(work.addends);
  const auto result = [&](float sum, float addend) {
    return (addends == nullptr ? sum : sum + addend) * work.factor;
  };
  const auto take_group = [&](int64_t first) {
    if (!is_aligned(sums, sizeof(GroupOf<Code>)) || !is_aligned(addends, sizeof(GroupOf<Code>)))
      return false;
    Packet packets[2] = {};
    packets[0].load(sums + first);
    if (addends != nullptr) packets[1].load(addends + first);
    GroupValues values[2];
    decode_rows(kCodec, packets, values);
    OPTBENCH_UNROLL
    for (int i = 0; i < kGroupLength; ++i) values[0][i] = result(values[0][i], values[1][i]);
    encode_packet<kCodec>(values[0], packets[0]);
    packets[0].store(sums + first);
    return true;
  };
  for_each_group(work.length, take_group, [&](int64_t i) {
    const float addend = addends == nullptr ? 0 : decode(kCodec, addends[i]);
    sums[i] = static_cast<Code>(encode_nearest(kCodec, result(decode(kCodec, sums[i]), addend)));
  });
}

// Gives the values that a piece's group casts, and the word of its block; or null, if the group may
// lie in more than one block.
template <Codec kMaster>
__device__ __forceinline__ uint32_t* load_group(const ShardCast& work, int64_t first,
                                                GroupValues& values) {
  const CastWork& matrix = work.matrix;
  Packet packet;
  packet.load(static_cast<const CodeOf<kMaster>*>(matrix.master.codes) + first);
  const float scale =
      is_scaled(kMaster) ? matrix.master.scales[first >> matrix.master_block_shift] : 1;
  const LogicalIndex start = locate(work.map, first);
  if (start.contiguous < kGroupLength || ((start.index | matrix.columns) & (kGroupLength - 1)) != 0)
    return nullptr;
  uint32_t* const block = block_at(work, start.index);
  decode_packet<kMaster>(packet, values);
  OPTBENCH_UNROLL
  for (float& value : values) value = is_scaled(kMaster) ? value * scale : value;
  return block;
}

template <Codec kMaster>
__global__ void __launch_bounds__(kThreads) measure_shard_kernel(const ShardCast work) {
  const auto take_group = [&](int64_t first) {
    GroupValues values;
    uint32_t* const block = load_group<kMaster>(work, first, values);
    if (block != nullptr) raise_maximum(block, bf16_magnitude_bits(largest_magnitude(values, 0)));
    return block != nullptr;
  };
  for_each_group(work.length, take_group, [&](int64_t i) {
    raise_maximum(block_at(work, locate(work.map, i).index),
                  magnitude_bits_unless_nan(value_to_cast(work.matrix, i)));
  });
}

__global__ void __launch_bounds__(kThreads)
    scale_shard_kernel(const ShardCast work, ShardPass pass) {
  for_each_index(work.blocks, [&](int64_t block) { scale_block(work, pass, block); });
}

template <Codec kMaster>
__global__ void __launch_bounds__(kThreads) quantise_shard_kernel(const ShardCast work) {
  const auto take_group = [&](int64_t first) {
    GroupValues values;
    const uint32_t* const block = load_group<kMaster>(work, first, values);
    if (block == nullptr || !is_aligned(work.matrix.codes, kGroupLength)) return false;
    cast_to_fp8(values, float_of(*block)).store(work.matrix.codes + first);
    return true;
  };
  for_each_group(work.length, take_group, [&](int64_t i) {
    quantise_element(work, i, *block_at(work, locate(work.map, i).index));
  });
}

template <Codec kMaster>
auto element_kernel_of(ShardPass pass) {
  return pass == ShardPass::measure ? &measure_shard_kernel<kMaster>
                                    : &quantise_shard_kernel<kMaster>;
}

}  // namespace

cudaError_t launch_accumulation(const Accumulation& work, cudaStream_t stream) {
  const auto narrow =
      work.codec == Codec::bf16 ? &accumulate_kernel<Codec::bf16> : &accumulate_kernel<Codec::fp16>;
  return launch(work.codec == Codec::fp32 ? &accumulate_kernel<Codec::fp32> : narrow,
                blocks_for_groups(work.length), kThreads, stream, work);
}

cudaError_t launch_shard_cast(const ShardCast& work, ShardPass pass, cudaStream_t stream) {
  if (pass == ShardPass::scale || pass == ShardPass::remember)
    return launch(&scale_shard_kernel, blocks_for(work.blocks), kThreads, stream, work, pass);
  return launch(work.matrix.master_codec == Codec::fp32
                    ? element_kernel_of<Codec::fp32>(pass)
                    : element_kernel_of<Codec::scaled_fp16>(pass),
                blocks_for_groups(work.length), kThreads, stream, work);
}

}  // namespace optbench::kernels::cuda
