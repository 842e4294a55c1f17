// Rounding to a narrow format, by arithmetic on values: nothing here knows a format's bit layout.
// Each function replaces fp32 values with what the format would give back.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include "lib/core/precision.h"
#include "lib/reference/random.h"

namespace optbench::reference {

// The largest power of two that is not above a positive normal `magnitude`.
inline double binade(double magnitude) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(magnitude) & 0x7FF0000000000000);
}

// fp8 saturates; the others overflow to infinity. A codebook needs its table, and so `store`.
void round_nearest(DType dtype, std::span<float> values);
inline float nearest(DType dtype, float value) {
  round_nearest(dtype, {&value, 1});
  return value;
}
// Saturates, as FP8 casts in training do.
void round_to_e5m2(std::span<float> values);
void round_ties_away(DType dtype, std::span<float> values);
// `first` is the index in `stream` of values[0].
void round_stochastic(DType dtype, const RandomStream& stream, int64_t first,
                      std::span<float> values);

float largest_finite_magnitude(std::span<const float> values);

// Rounds `values` as storing them in `format` would. `first` must start a block. `tensor_amax` is
// used only if one scale covers the whole tensor.
void store(const SlotFormat& format, const RandomStream& stream, int64_t first, float tensor_amax,
           std::span<float> values);

// Rounds a master, before it is stored, to the parameter's format.
void cast_to_param(const Storage& storage, std::span<const float> master, std::span<float> param);

}  // namespace optbench::reference
