// Casting a master to an E4M3 parameter under one of Transformer Engine's recipes.
#pragma once

#include <cstdint>

#include "kernels/scales.h"
#include "kernels/tensor_work.h"

namespace optbench::kernels {

// Which elements share a scale, and how the scale is chosen.
enum class CastScaling : uint8_t {
  delayed,     // the whole matrix; from the maxima of earlier casts
  tensorwise,  // the whole matrix; from its current maximum
  row_128,     // 1x128, a power of two
  tile_128,    // 128x128, a power of two
  mx_32,       // 1x32, an E8M0 byte
};

// Both back ends cast a matrix in patches of kPatchSide^2 elements, which hold whole blocks.
inline constexpr int64_t kPatchSide = 128;

struct CastWork {
  int64_t rows = 0;
  int64_t columns = 0;
  Codec master_codec = Codec::fp32;  // fp32 or scaled_fp16
  StateArray master;
  int master_block_shift = 0;  // element index >> this = index of the master's scale
  uint8_t* codes = nullptr;
  void* scales = nullptr;  // the decoding scales, row-major: fp32, or E8M0 bytes for mx_32
  CastScaling scaling = CastScaling::tensorwise;
  // Delayed scaling: the next scale, then `history_length` maxima.
  float* delayed_state = nullptr;
  int history_length = 0;
  bool most_recent = false;
  float delayed_range = 0;  // 448 * 2^-margin
  uint32_t tensor = 0;      // the index of the matrix's TensorWork
};

OPTBENCH_INLINE constexpr int64_t patches_along(int64_t extent) {
  return (extent + kPatchSide - 1) / kPatchSide;
}

OPTBENCH_INLINE constexpr bool covers_matrix(CastScaling scaling) {
  return scaling == CastScaling::delayed || scaling == CastScaling::tensorwise;
}

OPTBENCH_INLINE constexpr int64_t block_columns(CastScaling scaling) {
  return scaling == CastScaling::mx_32 ? 32 : kPatchSide;
}

OPTBENCH_INLINE int64_t scale_index(const CastWork& work, int64_t row, int64_t column) {
  if (covers_matrix(work.scaling)) return 0;
  if (work.scaling == CastScaling::mx_32) return row * ((work.columns + 31) / 32) + column / 32;
  const int64_t block_row = work.scaling == CastScaling::tile_128 ? row / kPatchSide : row;
  return block_row * patches_along(work.columns) + column / kPatchSide;
}

// In Transformer Engine, a block's maximum ignores NaNs but not infinities.
OPTBENCH_INLINE uint32_t magnitude_bits_unless_nan(float value) {
  const uint32_t magnitude = bits_of(value) & kMagnitudeMask;
  return magnitude <= kInfinityBits ? magnitude : 0;
}

OPTBENCH_INLINE float scale_to_range(float range, uint32_t amax_bits, float otherwise) {
  if (amax_bits == 0 || amax_bits >= kInfinityBits) return otherwise;
  return lesser(range / float_of(amax_bits), float_of(kInfinityBits - 1));
}

// The biased exponent of the least power of two that brings the maximum within range.
OPTBENCH_INLINE uint32_t mx_exponent(uint32_t amax_bits) {
  const uint32_t bits = bits_of(float_of(amax_bits) * (1.0F / 448));
  return bits <= bits_of(0x1p-127F) ? 0 : lesser((bits + 0x7FFFFF) >> 23, 254U);
}

OPTBENCH_INLINE float mx_value(uint32_t exponent) {
  if (exponent == 255) return float_of(kQuietNanBits);
  return exponent == 0 ? 0x1p-127F : float_of(exponent << 23);
}

// Returns the factor that encodes a block. With `publish`, also stores the scale that decodes it.
OPTBENCH_INLINE float block_multiplier(const CastWork& work, uint32_t amax_bits, int64_t index,
                                       bool publish) {
  if (work.scaling == CastScaling::mx_32) {
    const uint32_t exponent = mx_exponent(amax_bits);
    if (publish) static_cast<uint8_t*>(work.scales)[index] = static_cast<uint8_t>(exponent);
    return mx_value(254 - exponent);
  }
  float scale = work.scaling == CastScaling::delayed ? work.delayed_state[0]
                                                     : scale_to_range(448, amax_bits, 1);
  if (!covers_matrix(work.scaling)) scale = float_of(bits_of(scale) & kInfinityBits);
  if (publish) static_cast<float*>(work.scales)[index] = 1 / scale;
  return scale;
}

// Appends the new maximum to the history and derives the next scale. Call it after the last patch.
OPTBENCH_INLINE void advance_delayed_scale(const CastWork& work, uint32_t amax_bits) {
  float* history = work.delayed_state + 1;
  uint32_t chosen = amax_bits;
  for (int slot = 1; slot < work.history_length; ++slot) {
    if (!work.most_recent) chosen = greater(chosen, bits_of(history[slot]));
    history[slot] = slot + 1 < work.history_length ? history[slot + 1] : float_of(amax_bits);
  }
  work.delayed_state[0] = scale_to_range(work.delayed_range, chosen, work.delayed_state[0]);
}

}  // namespace optbench::kernels
