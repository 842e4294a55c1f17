// The fused step: one warp per chunk, any number of tensors per launch.
#include <utility>

#include "kernels/cuda/draws.cuh"
#include "kernels/cuda/tile.cuh"
#include "kernels/scales.h"

namespace optbench::kernels::cuda {
namespace {

// A tile holds whole blocks, so their new values wait in registers for their scales.
constexpr int kUpdateRows = 2;
using UpdateTile = Tile<kUpdateRows>;
using RowValues = GroupValues[kUpdateRows];
using RowPackets = Packet[kUpdateRows];
static_assert(UpdateTile::kLength == kLargestBlock && kSmallestBlock == 8 * kGroupLength);

// What encoding needs beside the values, and is the same for a whole chunk. A warp keeps it in
// shared memory, as it does its ChunkPointers.
struct Encoding {
  uint64_t key[kStateCount];
  float tensor_scale[kStateCount];  // the new ones, under Scaling::tensor
  ChunkMap map;
};

// Each of the warp's first lanes prepares one state.
__device__ __forceinline__ void prepare_encoding(const TensorWork& tensor, const Formats& f,
                                                 const Coefficients& c, const Chunk& chunk,
                                                 const TensorMaxima& maxima, Encoding& encoding) {
  const int state = lane_index();
  if (f.stochastic && state < kStateCount) {
    encoding.key[state] = rounding_key(c.seed, state, tensor.id, c.step);
    if (state == 0) encoding.map = ChunkMap(tensor.logical, chunk.index * kChunkLength);
  }
  if (f.scaling == Scaling::tensor && state < kStateCount) {
    const Codec codec = state_codec(tensor.formats, state);
    const Scale scale = scale_for(codec, maxima.amax_bits[state]);
    encoding.tensor_scale[state] = scale.encode;
    if (chunk.index == 0 && is_scaled(codec)) *tensor.state[state].scales = scale.decode;
  }
  __syncwarp();
}

// The factors that encode each of a lane's groups.
using TileScales = float[kStateCount][kUpdateRows];

// Publishes the new scales of a tile's blocks, for kStates states from kFirst on. Each lane derives
// the scale of one row of one state, and then they exchange them.
template <int kFirst, int kStates>
__device__ __forceinline__ void rescale_blocks(const ChunkArrays& arrays, const UpdateTile& tile,
                                               const TileValues<kUpdateRows>& x,
                                               TileScales& scales) {
  constexpr int kShares = kStates * kUpdateRows;
  const int block = 1 << arrays.block_shift;
  const int own_row = lane_index() % kUpdateRows;
  const int own_state = kFirst + lane_index() % kShares / kUpdateRows;
  CodecBit own_codec = Codec::none;
  uint32_t maxima[kShares] = {};
  OPTBENCH_UNROLL
  for (int state = kFirst; state < kFirst + kStates; ++state) {
    if (state == own_state) own_codec = arrays.state[state];
    if (!arrays.state[state].is_scaled()) continue;
    const float upper = largest_finite_magnitude(x[state][0], 0);
    const float lower = largest_finite_magnitude(x[state][1], block > kRowLength ? upper : 0);
    maxima[(state - kFirst) * kUpdateRows] = bits_of(block > kRowLength ? lower : upper);
    maxima[(state - kFirst) * kUpdateRows + 1] = bits_of(lower);
  }
  // The new scale depends on every neighbour's load of the old one, so it cannot overtake them.
  const uint32_t amax = max_of_own_row(maxima, block / kGroupLength);
  // A lane with no scale to derive divides 1, since a zero would take the division's slow path.
  const Scale scale = scale_for(own_codec.codec(), own_codec.is_scaled() ? amax : bits_of(1));
  const uint32_t offset =
      tile.first + own_row * kRowLength + lane_index() / kShares * kShares * kGroupLength;
  if (own_codec.is_scaled() && offset < arrays.length && (offset & (block - 1)) == 0)
    arrays.at->scales[own_state][offset >> arrays.block_shift] = scale.decode;
  OPTBENCH_UNROLL
  for (int share = 0; share < kShares; ++share) {
    const int state = kFirst + share / kUpdateRows;
    if (arrays.state[state].is_scaled())
      scales[state][share % kUpdateRows] = from_owner_of_row<kShares>(scale.encode, share);
  }
}

template <int kVariant>
__device__ __forceinline__ void find_scales(const ChunkArrays& arrays, const Encoding& encoding,
                                            const UpdateTile& tile,
                                            const TileValues<kUpdateRows>& x, TileScales& scales) {
  if (arrays.by_block) {
    // The states that may be scaled. Their number is rounded up to a power of two.
    constexpr Variant kKnown = gpu_variant_at(kVariant);
    constexpr bool kWeightMayBe = !kKnown.is_hot || is_scaled(kKnown.formats.master);
    constexpr int kCount = greater(kKnown.moments + (kWeightMayBe ? 1 : 0), 1);
    constexpr int kFirst = kWeightMayBe || kCount > 2 ? kWeight : kFirstMoment;
    return rescale_blocks<kFirst, (kCount > 2 ? 4 : kCount)>(arrays, tile, x, scales);
  }
  OPTBENCH_UNROLL
  for (int state = 0; state < kStateCount; ++state) {
    if (arrays.state[state].is_scaled())
      scales[state][0] = scales[state][1] = encoding.tensor_scale[state];
  }
}

__device__ __forceinline__ void encode_rows(CodecBit codec, const RowValues& values,
                                            RowPackets& packets) {
  with_codec(codec, [&](auto tag) {
    OPTBENCH_UNROLL
    for (int row = 0; row < kUpdateRows; ++row)
      encode_packet<decltype(tag)::value>(values[row], packets[row]);
  });
}

__device__ __forceinline__ void encode_by_codebook(CodecBit codec,
                                                   const float (&scales)[kUpdateRows],
                                                   RowValues& values, RowPackets& packets) {
  // A division has a branch that no load is moved across, so all of them precede the lookups.
  for_each_slot<kUpdateRows>([&](int row, int i) { values[row][i] /= scales[row]; });
  OPTBENCH_UNROLL
  for (int row = 0; row < kUpdateRows; ++row)
    encode_packet(table_of(codec), values[row], packets[row]);
}

__device__ __forceinline__ void encode_state(const ChunkArrays& arrays, bool is_stochastic,
                                             const Encoding& encoding, int state,
                                             const UpdateTile& tile,
                                             const int64_t (&pairs)[kUpdateRows],
                                             const float (&scales)[kUpdateRows], RowValues& values,
                                             RowPackets& packets) {
  const CodecBit codec = arrays.state[state];
  if (codec.is_scaled()) {
    if (state != kWeight && codec.is_codebook())
      return encode_by_codebook(codec, scales, values, packets);
    for_each_slot<kUpdateRows>([&](int row, int i) { values[row][i] *= scales[row]; });
  }
  if (!is_stochastic || codec.is(Codec::fp32) || codec.is(Codec::none))
    return encode_rows(codec, values, packets);
  RowPackets draws = {};
  draw_rows(encoding.key[state], encoding.map, tile.groups, pairs, draws);
  with_codec(codec, [&](auto tag) {
    OPTBENCH_UNROLL
    for (int row = 0; row < kUpdateRows; ++row)
      encode_packet<decltype(tag)::value>(values[row], draws[row], packets[row]);
  });
}

__device__ __forceinline__ void encode_split(CodecBit codec, const RowValues& weights,
                                             TileCodes<kUpdateRows>& codes) {
  with_split(codec, [&](Codec as) {
    OPTBENCH_UNROLL
    for (int row = 0; row < kUpdateRows; ++row) {
      const auto split = [&](int i) { return split_master(as, weights[row][i]); };
      codes.state[kWeight][row].fill<uint16_t>([&](int i) { return split(i).param; });
      codes.beside[row].fill<uint16_t>([&](int i) { return split(i).rest; });
    }
  });
}

template <int kVariant>
__device__ __forceinline__ void encode_tile(const ChunkArrays& arrays, bool is_stochastic,
                                            const Encoding& encoding, const UpdateTile& tile,
                                            TileValues<kUpdateRows>& x,
                                            TileCodes<kUpdateRows>& codes) {
  TileScales scales = {};
  find_scales<kVariant>(arrays, encoding, tile, x, scales);
  int64_t pairs[kUpdateRows] = {};
  if (is_stochastic) locate_pairs(encoding.map, tile.groups, pairs);
  const auto encode = [&](int state) {
    encode_state(arrays, is_stochastic, encoding, state, tile, pairs, scales[state], x[state],
                 codes.state[state]);
  };
  if (arrays.beside.is_split()) {
    encode_split(arrays.beside, x[kWeight], codes);
  } else {
    if (!arrays.beside.is(Codec::none)) {
      encode_rows(arrays.beside.is(Codec::bf16) ? Codec::bf16 : Codec::fp16, x[kWeight],
                  codes.beside);
    }
    encode(kWeight);
  }
  OPTBENCH_UNROLL
  for (int state = kFirstMoment; state < kStateCount; ++state) encode(state);
}

// Padding lanes read other lanes' elements, so no store may precede the shuffles of rescale_blocks.
__device__ __forceinline__ void store_tile(const ChunkArrays& arrays, const UpdateTile& tile,
                                           const TileCodes<kUpdateRows>& codes) {
  for_each_access(tile.has_whole_groups, [&](auto access) {
    if (!arrays.beside.is(Codec::none))
      store_rows(access, Codec::bf16, arrays.at->beside, tile.groups, codes.beside);
    OPTBENCH_UNROLL
    for (int state = 0; state < kStateCount; ++state) {
      store_rows(access, arrays.state[state], arrays.at->codes[state], tile.groups,
                 codes.state[state]);
    }
  });
}

template <int kVariant>
__global__ void __launch_bounds__(kTileThreads, resident_blocks(kVariant))
    update_kernel(const UpdateArguments arguments) {
  const uint32_t index = warp_index(kTileThreads);
  if (index >= arguments.work.count) return;
  const Chunk chunk = arguments.work.chunks[index];
  const TensorInput input = arguments.work.inputs[chunk.tensor];
  if (arguments.outcome->skipped || input.grad == nullptr) return;
  const TensorWork& tensor = arguments.work.tensors[chunk.tensor];
  const Formats f = formats_of_variant<kVariant>(tensor.formats);
  const Coefficients rule = arguments.rules[input.rule];
  const Coefficients& c = held_for<kVariant>(rule);
  const float grad_scale = arguments.outcome->grad_scale * c.sign;
  TensorMaxima& maxima = arguments.maxima[chunk.tensor];
  const ChunkArrays opened = open_chunk(tensor, f, chunk, input.grad, maxima.old_scale);
  __shared__ Encoding encodings[kTileThreads / kWarp];
  Encoding& encoding = encodings[threadIdx.x / kWarp];
  if (f.stochastic || f.scaling == Scaling::tensor)
    prepare_encoding(tensor, f, c, chunk, maxima, encoding);

  const bool measures_cast = update_measures_cast(f) && arguments.cast_amax_bits != nullptr;
  float weight_amax = 0;
  for_each_tile<kVariant, kUpdateRows>(
      opened, [&](const ChunkArrays& arrays, const UpdateTile& tile) {
        TileCodes<kUpdateRows> codes{};
        load_tile(arrays, tile, codes);
        TileValues<kUpdateRows> x = {};
        advance_tile<kVariant>(arrays, c, grad_scale, true, codes, x);
        if (measures_cast) {
          OPTBENCH_UNROLL
          for (int row = 0; row < kUpdateRows; ++row) {
            // A padding lane may have read weights that their own lane had already updated.
            if (!tile.groups[row].is_padding)
              weight_amax = largest_magnitude(x[kWeight][row], weight_amax);
          }
        }
        // A narrow format fills only some of a packet's words. Clearing frees the registers of the
        // rest.
        codes = {};
        encode_tile<kVariant>(arrays, f.stochastic, encoding, tile, x, codes);
        store_tile(arrays, tile, codes);
      });
  if (!measures_cast) return;
  const uint32_t amax = __reduce_max_sync(kWholeWarp, bf16_magnitude_bits(weight_amax));
  if (lane_index() == 0) raise_maximum(arguments.cast_amax_bits + chunk.tensor, amax);
}

template <int... kVariants>
auto update_kernel_of(int variant, std::integer_sequence<int, kVariants...> /*all*/) {
  void (*const kernels[])(UpdateArguments) = {&update_kernel<kVariants>...};
  return kernels[variant];
}

}  // namespace

cudaError_t launch_update(int variant, const UpdateArguments& arguments, cudaStream_t stream) {
  return launch_on_chunks(
      update_kernel_of(variant, std::make_integer_sequence<int, kGpuVariantCount>()), arguments,
      stream);
}

cudaError_t probe_kernels() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, &update_kernel<0>);
}

}  // namespace optbench::kernels::cuda
