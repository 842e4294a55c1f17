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

// Up to kPatchSide elements of one row.
struct Segment {
  int64_t row;
  int64_t column;
  int64_t length;

  int64_t first(const CastWork& work) const { return row * work.columns + column; }
};

// Calls visit(number, segment) for each segment of a patch. Only tile_128 needs a square patch;
// under any other scaling a patch is consecutive segments, so that memory is read in order.
template <class Visit>
HWY_INLINE void for_each_segment(const CastWork& work, int64_t patch, Visit visit) {
  const int64_t along = patches_along(work.columns);
  const bool is_square = work.scaling == CastScaling::tile_128;
  int64_t row = is_square ? patch / along * kPatchSide : patch * kPatchSide / along;
  int64_t column = (is_square ? patch : patch * kPatchSide) % along * kPatchSide;
  for (int64_t number = 0; number < kPatchSide && row < work.rows; ++number) {
    visit(number, Segment{row, column, lesser(kPatchSide, work.columns - column)});
    if (!is_square) column = column + kPatchSide < work.columns ? column + kPatchSide : 0;
    if (is_square || column == 0) ++row;
  }
}

// Returns `length` master values as fp32, followed by zeros up to the next multiple of 32.
HWY_INLINE const float* master_of(const CastWork& work, int64_t first, int64_t length,
                                  float* buffer) {
  if (work.master_codec == Codec::fp32 && length % 32 == 0)
    return static_cast<const float*>(work.master.codes) + first;
  for (int64_t at = first, end = first + length; at < end;) {
    const int64_t block = at >> work.master_block_shift;
    const int64_t stop = lesser(end, (block + 1) << work.master_block_shift);
    widen(work.master_codec,
          static_cast<const std::byte*>(work.master.codes) + at * code_bytes(work.master_codec),
          stop - at, is_scaled(work.master_codec) ? work.master.scales[block] : 1,
          buffer + (at - first));
    at = stop;
  }
  std::fill(buffer + length, buffer + kPatchSide, 0.0F);
  return buffer;
}

HWY_INLINE void prefetch_after(const CastWork& work, const Segment& segment) {
  const int64_t stride = work.scaling == CastScaling::tile_128 ? work.columns : kPatchSide;
  const int64_t first = segment.first(work) + 4 * stride;
  if (first + kPatchSide > work.rows * work.columns) return;
  prefetch(work.master.codes, code_bytes(work.master_codec), first, kPatchSide);
  prefetch(work.codes, 1, first, kPatchSide);
}

// Stores `count` values, and the rest of their last vector, rounded to bf16. Returns `amax` raised
// to their magnitudes, ignoring NaNs.
HWY_INLINE Words round_and_measure(const float* master, int64_t count, float* rounded, Words amax) {
  for (int64_t at = 0; at < count; at += lanes()) {
    const Floats value = hn::LoadU(FloatTag(), master + at);
    const Floats nearest =
        as_floats(hn::And(toward_nearest_bf16(as_words(value)), words(0xFFFF0000)));
    const auto is_nan = hn::IsNaN(value);
    amax = hn::Max(amax, magnitude_bits(hn::IfThenZeroElse(is_nan, nearest)));
    hn::Store(hn::IfThenElse(is_nan, as_floats(words(kQuietNanBits)), nearest), FloatTag(),
              rounded + at);
  }
  return amax;
}

// Rounding to bf16 keeps the order of magnitudes, so only the largest needs to be rounded.
inline uint32_t measure_run(const CastWork& work, int64_t first, int64_t length) {
  HWY_ALIGN float buffer[kPatchSide];
  const float* master = master_of(work, first, length, buffer);
  Words amax = words(0);
  for (int64_t at = 0; at < length; at += lanes()) {
    const Floats value = hn::LoadU(FloatTag(), master + at);
    amax = hn::Max(amax, magnitude_bits(hn::IfThenZeroElse(hn::IsNaN(value), value)));
  }
  return encode_nearest(Codec::bf16, float_of(largest(amax))) << 16;
}

inline void cast_run(const CastWork& work, int64_t first, int64_t length, float multiplier) {
  HWY_ALIGN float rounded[kPatchSide];
  round_and_measure(master_of(work, first, length, rounded), length, rounded, words(0));
  narrow(Codec::scaled_fp8, rounded, length, multiplier, work.codes + first);
}

inline uint32_t measure_patch(const CastWork& work, int64_t patch) {
  uint32_t amax_bits = 0;
  for_each_segment(work, patch, [&](int64_t, const Segment& segment) OPTBENCH_LAMBDA {
    amax_bits = greater(amax_bits, measure_run(work, segment.first(work), segment.length));
  });
  return amax_bits;
}

inline uint32_t cast_patch(const CastWork& work, int64_t patch, uint32_t matrix_amax_bits) {
  HWY_ALIGN float rounded[kPatchSide][kPatchSide];
  const bool by_row = work.scaling == CastScaling::row_128 || work.scaling == CastScaling::mx_32;
  const int64_t width = block_columns(work.scaling);
  float multipliers[kPatchSide][kPatchSide / 32];
  Words amax = words(0);
  int64_t scale = 0;
  for_each_segment(work, patch, [&](int64_t number, const Segment& segment) OPTBENCH_LAMBDA {
    prefetch_after(work, segment);
    const float* master = master_of(work, segment.first(work), segment.length, rounded[number]);
    scale = scale_index(work, segment.row, segment.column);
    if (!by_row) amax = round_and_measure(master, segment.length, rounded[number], amax);
    for (int64_t at = 0, block = 0; by_row && at < segment.length; at += width, ++block) {
      const Words most = round_and_measure(master + at, lesser(width, segment.length - at),
                                           rounded[number] + at, words(0));
      multipliers[number][block] = block_multiplier(work, largest(most), scale + block, true);
    }
  });
  const bool whole = covers_matrix(work.scaling);
  const uint32_t amax_bits = largest(amax);
  const float shared = by_row ? 0
                              : block_multiplier(work, whole ? matrix_amax_bits : amax_bits, scale,
                                                 !whole || patch == 0);
  for_each_segment(work, patch, [&](int64_t number, const Segment& segment) OPTBENCH_LAMBDA {
    const float* factors = by_row ? multipliers[number] : &shared;
    uint8_t* codes = work.codes + segment.first(work);
    if (segment.length == kPatchSide)
      return narrow_spans(Codec::scaled_fp8, rounded[number], kPatchSide, factors, width, nullptr,
                          codes);
    for (int64_t at = 0; at < segment.length; at += width)
      narrow(Codec::scaled_fp8, rounded[number] + at, lesser(width, segment.length - at),
             *factors++, codes + at);
  });
  return amax_bits;
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
