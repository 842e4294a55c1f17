// The FP8 cast of one rank's piece of a matrix. A block may straddle ranks, so it takes three
// passes, and the ranks reduce their maxima between the first two.
#pragma once

#include "kernels/codecs.h"
#include "kernels/fp8_cast.h"
#include "kernels/index_map.h"

namespace optbench::kernels {

struct ShardCast {
  CastWork matrix;  // its `master` and `codes` point to the piece's first element
  IndexMap map;     // from the piece into the matrix
  int64_t length = 0;
  // One word for each block of the matrix: first its maximum (zeroed beforehand), then its factor.
  uint32_t* block_bits = nullptr;
  int64_t blocks = 0;
};

enum class ShardPass : uint8_t {
  measure,
  scale,  // covers every block, so that each rank has all scales without gathering them
  quantise,
  remember,  // replaces scale and quantise: only records the maximum for delayed scaling
};

OPTBENCH_INLINE float value_to_cast(const CastWork& matrix, int64_t element) {
  const float master =
      is_scaled(matrix.master_codec)
          ? decode(Codec::scaled_fp16, static_cast<const uint16_t*>(matrix.master.codes)[element]) *
                matrix.master.scales[element >> matrix.master_block_shift]
          : static_cast<const float*>(matrix.master.codes)[element];
  return decode(Codec::bf16, encode_nearest(Codec::bf16, master));
}

OPTBENCH_INLINE uint32_t* block_at(const ShardCast& work, int64_t index) {
  const int64_t row = index / work.matrix.columns;
  return work.block_bits + scale_index(work.matrix, row, index - row * work.matrix.columns);
}

OPTBENCH_INLINE void scale_block(const ShardCast& work, ShardPass pass, int64_t block) {
  const uint32_t amax_bits = work.block_bits[block];
  if (pass == ShardPass::scale)
    work.block_bits[block] = bits_of(block_multiplier(work.matrix, amax_bits, block, true));
  if (work.matrix.scaling == CastScaling::delayed) advance_delayed_scale(work.matrix, amax_bits);
}

OPTBENCH_INLINE void quantise_element(const ShardCast& work, int64_t element, uint32_t multiplier) {
  work.matrix.codes[element] = static_cast<uint8_t>(encode_nearest(
      Codec::scaled_fp8, value_to_cast(work.matrix, element) * float_of(multiplier)));
}

}  // namespace optbench::kernels
