// The FP8 cast of one patch. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_CAST_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_CAST_INL_H
#undef OPTBENCH_KERNELS_CPU_CAST_INL_H
#else
#define OPTBENCH_KERNELS_CPU_CAST_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "kernels/cpu/arrays-inl.h"
#include "kernels/fp8_cast.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

// A patch of the master, rounded to bf16 and held in cache, with zeros past the matrix's edge.
struct Patch {
  int64_t first_row;
  int64_t first_column;
  int64_t rows;
  int64_t columns;
  HWY_ALIGN float value[kPatchSide][kPatchSide];
};

inline void load_patch(const CastWork& work, int64_t index, Patch& patch) {
  patch.first_row = index / patches_along(work.columns) * kPatchSide;
  patch.first_column = index % patches_along(work.columns) * kPatchSide;
  patch.rows = lesser(kPatchSide, work.rows - patch.first_row);
  patch.columns = lesser(kPatchSide, work.columns - patch.first_column);
  const bool scaled = is_scaled(work.master_codec);
  for (int64_t row = 0; row < patch.rows; ++row) {
    float* values = patch.value[row];
    const int64_t first = (patch.first_row + row) * work.columns + patch.first_column;
    for (int64_t at = first, end = first + patch.columns; at < end;) {
      const int64_t block = at >> work.master_block_shift;
      const int64_t stop = lesser(end, (block + 1) << work.master_block_shift);
      widen(work.master_codec,
            static_cast<const std::byte*>(work.master.codes) + at * code_bytes(work.master_codec),
            stop - at, scaled ? work.master.scales[block] : 1, values + (at - first));
      at = stop;
    }
    std::fill(values + patch.columns, values + kPatchSide, 0.0F);
    for (int64_t i = 0; i < kPatchSide; i += lanes()) {
      const Words bits = with_one_nan(hn::Load(FloatTag(), values + i));
      const Words rounded =
          hn::And(hn::Add(bits, ties_to_even_increment<16>(bits)), words(0xFFFF0000));
      hn::Store(as_floats(rounded), FloatTag(), values + i);
    }
  }
}

// `count` is a multiple of 32.
HWY_INLINE uint32_t amax_of(const float* values, int64_t count) {
  Words amax = words(0);
  for (int64_t i = 0; i < count; i += lanes()) {
    const Words magnitude = magnitude_bits(hn::Load(FloatTag(), values + i));
    amax = hn::Max(amax, hn::IfThenZeroElse(below(words(kInfinityBits), magnitude), magnitude));
  }
  return largest(amax);
}

HWY_INLINE uint32_t amax_of(const Patch& patch) {
  return amax_of(reinterpret_cast<const float*>(patch.value), patch.rows * kPatchSide);
}

inline uint32_t measure_patch(const CastWork& work, int64_t index) {
  Patch patch;
  load_patch(work, index, patch);
  return amax_of(patch);
}

inline uint32_t cast_patch(const CastWork& work, int64_t index, uint32_t matrix_amax_bits) {
  Patch patch;
  load_patch(work, index, patch);
  const bool by_row = work.scaling == CastScaling::row_128 || work.scaling == CastScaling::mx_32;
  const bool whole = covers_matrix(work.scaling);
  const uint32_t patch_amax = by_row ? 0 : amax_of(patch);
  float multiplier = by_row
                         ? 0
                         : block_multiplier(work, whole ? matrix_amax_bits : patch_amax,
                                            scale_index(work, patch.first_row, patch.first_column),
                                            !whole || index == 0);
  const int64_t width = block_columns(work.scaling);
  for (int64_t row = 0; row < patch.rows; ++row) {
    uint8_t* codes = work.codes + (patch.first_row + row) * work.columns + patch.first_column;
    for (int64_t column = 0; column < patch.columns; column += width) {
      const float* values = patch.value[row] + column;
      if (by_row) {
        multiplier = block_multiplier(
            work, amax_of(values, width),
            scale_index(work, patch.first_row + row, patch.first_column + column), true);
      }
      narrow(Codec::scaled_fp8, values, lesser(width, patch.columns - column), multiplier,
             codes + column);
    }
  }
  return patch_amax;
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
