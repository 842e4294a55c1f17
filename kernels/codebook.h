// The 8-bit codebook of bitsandbytes and torchao, one value at a time; see lib/core/codebook.cpp.
//
// Encoding needs no search. The floats that share their upper 16 bits are a bucket, and a bucket is
// so narrow that the nearest code changes at most once within it. So one lookup and one addition,
// whose carry marks that change, give the exact code.
#pragma once

#include <cstdint>

#include "kernels/codecs.h"

namespace optbench::kernels {

inline constexpr int kCodeCount = 256;
// Magnitudes are clamped to these bits: 2^-23, whose code is that of zero, and 1.
inline constexpr uint32_t kLeastBucketBits = 0x34000000;
inline constexpr uint32_t kLastBucketBits = 0x3F800000;
inline constexpr uint32_t kBucketsPerSign = ((kLastBucketBits - kLeastBucketBits) >> 16) + 1;

struct CodeTable {
  float value[kCodeCount] = {};
  // By rising magnitude, first for positive floats and then for negative ones. An entry plus the
  // rank of a float in its bucket has that float's code in its upper half.
  uint32_t bucket[2 * kBucketsPerSign] = {};
};

// A float's rank is the bits of its magnitude, inverted if it is negative. Ranks order as the
// floats do.
constexpr int32_t rank_of(float value) {
  const auto bits = __builtin_bit_cast(int32_t, value);
  return bits < 0 ? bits ^ INT32_MAX : bits;
}

constexpr float float_at_rank(int32_t rank) {
  return __builtin_bit_cast(float, rank < 0 ? rank ^ INT32_MAX : rank);
}

// The rank of the least float that rounds up to `above`, by torchao's comparison in fp32.
constexpr int32_t first_rank_to_round_up(float below, float above) {
  int32_t down = rank_of(below);
  int32_t up = rank_of(above);
  while (up - down > 1) {
    const int32_t middle = down + (up - down) / 2;
    (float_at_rank(middle) - below >= (above - below) * 0.5F ? up : down) = middle;
  }
  return up;
}

// The middle of one of `cells` equal cells from 0.1 to 1. An edge is exact in double, so it is
// rounded once, as by the fused multiply-add of torch.linspace.
constexpr float cell_middle(int cell, int cells) {
  const double width = (1.0F - 0.1F) / static_cast<float>(cells);
  float sum = 0;
  for (int edge = cell; edge <= cell + 1; ++edge)
    sum += static_cast<float>(2 * edge < cells ? 0.1F + width * edge : 1 - width * (cells - edge));
  return sum * 0.5F;
}

constexpr void fill_values(Codec codec, CodeTable& table) {
  constexpr float kDecades[] = {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F};
  const int zero = zero_code(codec);
  int code = zero;
  int cells = codec == Codec::signed_codebook ? 1 : 2;
  for (const float decade : kDecades) {
    for (int cell = 0; cell < cells; ++cell)
      table.value[++code] = decade * cell_middle(cell, cells);
    cells *= 2;
  }
  table.value[kCodeCount - 1] = 1;
  for (int below = 1; below <= zero; ++below)
    table.value[zero - below] = -table.value[zero + below];
}

constexpr CodeTable make_code_table(Codec codec) {
  CodeTable table;
  fill_values(codec, table);
  uint32_t code = 0;
  int64_t change = first_rank_to_round_up(table.value[0], table.value[1]);
  // From the bucket of -1 up to that of 1.
  for (uint32_t step = 0; step < 2 * kBucketsPerSign; ++step) {
    const bool is_negative = step < kBucketsPerSign;
    const uint32_t index = is_negative ? kBucketsPerSign - 1 - step : step - kBucketsPerSign;
    const int64_t least_bits = kLeastBucketBits + (index << 16);
    const int64_t first = is_negative ? ~(least_bits + 0xFFFF) : least_bits;
    while (change <= first) {
      ++code;
      change = code + 1 < kCodeCount
                   ? first_rank_to_round_up(table.value[code], table.value[code + 1])
                   : INT32_MAX;
    }
    table.bucket[is_negative ? kBucketsPerSign + index : index] = static_cast<uint32_t>(
        (int64_t{code} << 16) + greater<int64_t>(0x10000 - (change - first), 0) - first);
  }
  return table;
}

inline constexpr CodeTable kSignedCodes = make_code_table(Codec::signed_codebook);
inline constexpr CodeTable kUnsignedCodes = make_code_table(Codec::unsigned_codebook);

#if defined(__CUDACC__)
// In global memory, since constant memory serves a warp's different addresses one after another.
static __device__ const CodeTable kSignedCodesOnDevice = kSignedCodes;
static __device__ const CodeTable kUnsignedCodesOnDevice = kUnsignedCodes;
#endif

OPTBENCH_INLINE const CodeTable& code_table(Codec codec) {
#if defined(__CUDA_ARCH__)
  return codec == Codec::signed_codebook ? kSignedCodesOnDevice : kUnsignedCodesOnDevice;
#else
  return codec == Codec::signed_codebook ? kSignedCodes : kUnsignedCodes;
#endif
}

// Fresh state is all zero bytes, and the signed table's code 0 is negative. Adding zero makes such
// state +0, as in every other format.
OPTBENCH_INLINE float value_of_code(const CodeTable& table, uint32_t code, float scale) {
  return table.value[code] * scale + 0.0F;
}

// The table has no NaN, so a NaN gets the code of zero.
OPTBENCH_INLINE uint32_t nearest_code(const CodeTable& table, float value, float scale) {
  const uint32_t bits = bits_of(value / scale);
  const uint32_t negative = 0 - (bits >> 31);
  const uint32_t whole = bits & kMagnitudeMask;
  const uint32_t magnitude =
      lesser(greater(whole > kInfinityBits ? 0 : whole, kLeastBucketBits), kLastBucketBits);
  const uint32_t index = ((magnitude - kLeastBucketBits) >> 16) + (negative & kBucketsPerSign);
  return (table.bucket[index] + (magnitude ^ negative)) >> 16;
}

}  // namespace optbench::kernels
