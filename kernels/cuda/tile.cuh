// What the update and its measuring pass share: a warp finds its chunk, and for each tile of that
// it loads the arrays, decodes them and applies the rule.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/cuda/codebook.cuh"
#include "kernels/cuda/conversions.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/variants.h"

namespace optbench::kernels::cuda {

// The warps of a block share nothing, and small blocks waste fewer of a multiprocessor's registers.
inline constexpr int kTileThreads = 128;

// The blocks that must fit on a multiprocessor. From 7 down to 4, they limit a thread to 72, 80, 96
// and 128 registers. Hot kernels with scales have the most instructions for each byte, and so get
// the most blocks that make none of them spill. The compiler needs more registers from sm_100 on.
OPTBENCH_INLINE constexpr int resident_blocks(int variant) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
  constexpr int kWithScales = 6;
#else
  constexpr int kWithScales = 7;
#endif
  const Variant known = gpu_variant_at(variant);
  if (!known.is_hot) return known.moments > 2 ? 4 : 5;
  const Formats& f = known.formats;
  if (f.scaling == Scaling::none) return 6;
  return f.stochastic || f.grad == Codec::fp32 ? kWithScales - 1 : kWithScales;
}

inline cudaError_t launch_on_chunks(void (*kernel)(UpdateArguments),
                                    const UpdateArguments& arguments, cudaStream_t stream) {
  constexpr uint32_t kWarps = kTileThreads / kWarp;
  return launch(kernel, (arguments.work.count + kWarps - 1) / kWarps, kTileThreads, stream,
                arguments);
}

// Spelling out what the variant fixes lets the compiler fold the switches on it.
template <int kVariant, class AnyCodec>
__device__ __forceinline__ void drop_absent_moments(AnyCodec* moments) {
  constexpr int kKept = gpu_variant_at(kVariant).moments;
  OPTBENCH_UNROLL
  for (int i = kKept; i < kMostMoments; ++i) moments[i] = Codec::none;
}

template <int kVariant>
__device__ __forceinline__ Formats formats_of_variant(const Formats& at_run_time) {
  constexpr Variant kKnown = gpu_variant_at(kVariant);
  if constexpr (kKnown.is_hot) return kKnown.formats;
  Formats formats = at_run_time;
  drop_absent_moments<kVariant>(formats.moment);
  return formats;
}

// A hot kernel holds `value` in registers, where its constants fold. A general one has none to
// spare, so it gets the warp's copy in shared memory. Call this once for each type.
template <int kVariant, class T>
__device__ __forceinline__ const T& held_for(const T& value) {
  if constexpr (gpu_variant_at(kVariant).is_hot) {
    return value;
  } else {
    alignas(T) __shared__ char copies[kTileThreads / kWarp][sizeof(T)];
    T* const copy = reinterpret_cast<T*>(copies[threadIdx.x / kWarp]);
    if (lane_index() == 0) *copy = value;
    __syncwarp();
    return *copy;
  }
}

// Where a chunk begins in each of its tensor's arrays. A warp keeps these in shared memory, which
// spares each lane up to 20 registers.
struct ChunkPointers {
  const void* grad;
  void* beside;
  void* codes[kStateCount];
  float* scales[kStateCount];  // under Scaling::tensor, the old one
};

// A chunk's arrays, by the role that each has in a pass. One that the pass leaves alone has the
// codec none.
struct ChunkArrays {
  CodecBit grad;
  // The weight is in a whole master, or else in the parameter.
  CodecBit state[kStateCount];
  // The 16 bits beside the weight: the rest of a split master, or the parameter of a whole one.
  CodecBit beside;
  bool by_block;
  int block_shift;  // the logarithm of a block's length, under Scaling::block
  uint32_t length;
  bool is_aligned;  // for whole groups
  const ChunkPointers* at;
};

__device__ __forceinline__ bool has_aligned_groups(CodecBit codec, const void* codes) {
  return is_aligned(codes, greater(kGroupLength * codec.bytes(), 1));
}

// The whole warp must call this. Under Scaling::tensor it takes the old scales from `old_scales`,
// or if that is null from the tensor.
__device__ __forceinline__ ChunkArrays open_chunk(const TensorWork& tensor, const Formats& f,
                                                  const Chunk& chunk, const void* grad,
                                                  float* old_scales) {
  __shared__ ChunkPointers of_warps[kTileThreads / kWarp];
  ChunkPointers& pointers = of_warps[threadIdx.x / kWarp];
  const int64_t first = chunk.index * kChunkLength;
  const bool has_master = is_whole_master(f.master);
  ChunkArrays arrays{
      .grad = f.grad,
      .state = {has_master ? f.master : f.param},
      .beside = has_master ? f.param : f.master,
      .by_block = f.scaling == Scaling::block,
      .block_shift = __ffs(tensor.block) - 1,
      .length = static_cast<uint32_t>(lesser(int64_t{kChunkLength}, tensor.length - first)),
      .is_aligned = has_aligned_groups(f.param, tensor.param) && has_aligned_groups(f.grad, grad),
      .at = &pointers};
  const auto part = [&](CodecBit codec, const void* codes) {
    return static_cast<char*>(const_cast<void*>(codes)) + first * codec.bytes();
  };
  ChunkPointers found{};
  found.grad = part(f.grad, grad);
  found.beside = part(arrays.beside, has_master ? tensor.param : tensor.state[kWeight].codes);
  OPTBENCH_UNROLL
  for (int i = 0; i < kStateCount; ++i) {
    if (i != kWeight) arrays.state[i] = state_codec(f, i);
    if (arrays.state[i].is(Codec::none)) continue;
    const StateArray array = tensor.state[i];
    found.codes[i] = part(arrays.state[i], i != kWeight || has_master ? array.codes : tensor.param);
    if (!arrays.state[i].is_scaled()) continue;
    found.scales[i] = old_scales == nullptr ? array.scales : old_scales + i;
    if (arrays.by_block) found.scales[i] = array.scales + (first >> arrays.block_shift);
  }
  if (lane_index() == 0) pointers = found;
  __syncwarp();
  return arrays;
}

// The rows of a chunk that a warp works on at once.
template <int kRows>
struct Tile {
  static constexpr uint32_t kLength = kRows * kRowLength;

  uint32_t first;
  bool has_whole_groups;
  Group groups[kRows];  // this lane's
};

// Calls visit(the chunk's arrays, tile) for each tile.
template <int kVariant, int kRows, class Visit>
__device__ __forceinline__ void for_each_tile(const ChunkArrays& opened, Visit visit) {
  const ChunkArrays& held = held_for<kVariant>(opened);
  uint32_t first = 0;
  OPTBENCH_KEEP_LOOP
  do {
    // A copy from shared memory has lost what the compiler knew of it, so that is said again.
    ChunkArrays arrays = held;
    arrays.at = opened.at;
    drop_absent_moments<kVariant>(arrays.state + kFirstMoment);
    const uint32_t end = lesser(first + Tile<kRows>::kLength, arrays.length);
    Tile<kRows> tile{first, arrays.is_aligned && end % kGroupLength == 0, {}};
    OPTBENCH_UNROLL
    for (int row = 0; row < kRows; ++row) {
      tile.groups[row] =
          group_at(first + row * kRowLength + lane_index() * kGroupLength, arrays.length);
    }
    visit(arrays, tile);
    first = end;
  } while (first < held.length);
}

// A lane's share of a tile, as it is stored.
template <int kRows>
struct TileCodes {
  Packet grad[kRows];
  Packet state[kStateCount][kRows];
  Packet beside[kRows];
  float scale[kStateCount][kRows];
};

template <int kRows>
using TileValues = GroupValues[kStateCount][kRows];

template <int kRows>
__device__ __forceinline__ void load_tile(const ChunkArrays& arrays, const Tile<kRows>& tile,
                                          TileCodes<kRows>& codes) {
  const ChunkPointers& at = *arrays.at;
  OPTBENCH_UNROLL
  for (int state = 0; state < kStateCount; ++state) {
    if (!arrays.state[state].is_scaled()) continue;
    OPTBENCH_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const uint32_t index = arrays.by_block ? tile.groups[row].first >> arrays.block_shift : 0;
      codes.scale[state][row] = at.scales[state][index];
    }
  }
  for_each_access(tile.has_whole_groups, [&](auto access) {
    load_rows(access, arrays.grad, at.grad, tile.groups, codes.grad);
    if (arrays.beside.is_split())
      load_rows(access, Codec::bf16, at.beside, tile.groups, codes.beside);
    OPTBENCH_UNROLL
    for (int state = 0; state < kStateCount; ++state)
      load_rows(access, arrays.state[state], at.codes[state], tile.groups, codes.state[state]);
  });
}

// Calls visit(row, i) for each of a lane's elements.
template <int kRows, class Visit>
__device__ __forceinline__ void for_each_slot(Visit visit) {
  OPTBENCH_UNROLL
  for (int slot = 0; slot < kRows * kGroupLength; ++slot)
    visit(slot / kGroupLength, slot % kGroupLength);
}

// Turns a split master's codec into a constant, so that the choice is made once for a tile.
template <class Action>
__device__ __forceinline__ void with_split(CodecBit codec, Action action) {
  codec.is(Codec::kahan) ? action(Codec::kahan) : action(Codec::remainder);
}

template <int kRows>
__device__ __forceinline__ void decode_state(const ChunkArrays& arrays, int state,
                                             const TileCodes<kRows>& codes,
                                             GroupValues (&values)[kRows]) {
  const CodecBit codec = arrays.state[state];
  const Packet* packets = codes.state[state];
  const float* scales = codes.scale[state];
  if (state == kWeight && arrays.beside.is_split()) {
    with_split(arrays.beside, [&](Codec as) {
      for_each_slot<kRows>([&](int row, int i) {
        const Packet& rest = codes.beside[row];
        values[row][i] = join_master(as, {packets[row].get<uint16_t>(i), rest.get<uint16_t>(i)});
      });
    });
  } else if (state != kWeight && codec.is_codebook()) {
    const CodeTable& table = table_of(codec);
    for_each_slot<kRows>([&](int row, int i) {
      values[row][i] = value_of_code(table, packets[row].get<uint8_t>(i), scales[row]);
    });
  } else {
    decode_rows(codec, codes.state[state], values);
    if (codec.is_scaled())
      for_each_slot<kRows>([&](int row, int i) { values[row][i] *= scales[row]; });
  }
}

// Decodes a tile, and gives its new moments, unrounded. It gives the new weights only with
// `moves_weight`, and otherwise takes no root and no quotient. `grad_scale` has the rule's sign.
template <int kVariant, int kRows>
__device__ __forceinline__ void advance_tile(const ChunkArrays& arrays, const Coefficients& c,
                                             float grad_scale, bool moves_weight,
                                             const TileCodes<kRows>& codes, TileValues<kRows>& x) {
  GroupValues g[kRows] = {};
  decode_rows(arrays.grad, codes.grad, g);
  OPTBENCH_UNROLL
  for (int state = 0; state < kStateCount; ++state) decode_state(arrays, state, codes, x[state]);
  const auto advance = [&](bool moves) {
    for_each_slot<kRows>([&](int row, int i) {
      constexpr Variant kKnown = gpu_variant_at(kVariant);
      float weight = x[kWeight][row][i];
      float moments[kMostMoments];
      OPTBENCH_UNROLL
      for (int k = 0; k < kMostMoments; ++k) moments[k] = x[kFirstMoment + k][row][i];
      update_element<kKnown.formats.rule, kKnown.moments>(c, g[row][i] * grad_scale, weight,
                                                          moments);
      if (moves) x[kWeight][row][i] = weight;
      OPTBENCH_UNROLL
      for (int k = 0; k < kMostMoments; ++k) x[kFirstMoment + k][row][i] = moments[k];
    });
  };
  moves_weight ? advance(true) : advance(false);
}

}  // namespace optbench::kernels::cuda
