// A tile's operands are widened to fp32 a block at a time, into panels that a patch of sums in
// registers then reads in order. Lanes hold different sums, never parts of one, so neither the
// vector's width nor any block's size can change a bit.
#include "kernels/cpu/matrix_product.h"

#include <algorithm>

// foreach_target.h must precede highway.h.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matrix_product.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using SumTag = hn::ScalableTag<float>;
using Sums = hn::Vec<SumTag>;
constexpr int64_t kSumLanes = hn::MaxLanes(SumTag());

// A patch takes 12 of 16 vector registers, 24 of AVX-512's 32, and 18 of NEON's, where GCC
// spills 24.
constexpr int64_t kPatchRows = 6;
constexpr int64_t kPatchVectors = kSumLanes == 16 ? 4 : 2 + HWY_ARCH_ARM_A64;
constexpr int64_t kPatchColumns = kPatchVectors * kSumLanes;
// A transposed left operand's panel has this many values for each term, to be whole vectors.
constexpr int64_t kPaddedRows = 8;
static_assert(kProductSide % kPatchRows == 0 && kProductSide % kPatchColumns == 0);

// a * b + sum, rounded once.
HWY_INLINE Sums add_term(Sums a, Sums b, Sums sum) {
#if HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  return hn::MulAdd(a, b, sum);
#elif HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  return hn::MulAdd(a, b, sum);
#else
  // There is no FMA, and in fp32 a product that underflows or overflows would be rounded. In double
  // it is exact. Both addends then have at most 24 bits, so rounding their sum to 53 bits first
  // does not change how it rounds to 24.
  HWY_ALIGN float lanes[3][kSumLanes];
  hn::Store(a, SumTag(), lanes[0]);
  hn::Store(b, SumTag(), lanes[1]);
  hn::Store(sum, SumTag(), lanes[2]);
  for (int64_t i = 0; i < kSumLanes; ++i)
    lanes[2][i] = static_cast<float>(double{lanes[0][i]} * lanes[1][i] + lanes[2][i]);
  return hn::Load(SumTag(), lanes[2]);
#endif
}

// Widens kCount codes, or as many as there are before `end`.
template <int64_t kCount>
HWY_INLINE void widen_codes(const uint16_t* codes, const uint16_t* end, float* values) {
  if (HWY_UNLIKELY(end - codes < kCount)) {
    for (; codes < end; ++codes) *values++ = decode(Codec::bf16, *codes);
    return;
  }
  const hn::CappedTag<float, std::min(kCount, kSumLanes)> floats;
  const hn::RebindToUnsigned<decltype(floats)> words;
  const hn::Rebind<uint16_t, decltype(floats)> halves;
  for (size_t i = 0; i < kCount; i += hn::Lanes(floats)) {
    const auto wide = hn::PromoteTo(words, hn::LoadU(halves, codes + i));
    hn::Store(hn::BitCast(floats, hn::ShiftLeft<16>(wide)), floats, values + i);
  }
}

// Part of a row-major operand.
struct OperandBlock {
  const uint16_t* first;
  int64_t stride;
  int64_t rows;
  int64_t columns;
};

// Each row of the block is one term. A panel serves kStep columns, and has kWidth for each term.
template <int64_t kStep, int64_t kWidth>
HWY_INLINE void pack_panels(const OperandBlock block, float* panels) {
  for (int64_t k = 0; k < block.rows; ++k) {
    const uint16_t* row = block.first + k * block.stride;
    float* to = panels + k * kWidth;
    for (int64_t column = 0; column < block.columns; column += kStep, to += kPanelDepth * kWidth)
      widen_codes<kWidth>(row + column, row + block.columns, to);
  }
}

// Each column of the block is one term.
HWY_INLINE void pack_rows(const OperandBlock block, float* rows) {
  for (int64_t row = 0; row < block.rows; ++row) {
    const uint16_t* codes = block.first + row * block.stride;
    widen_codes<kProductDepth>(codes, codes + block.columns, rows + row * kProductDepth);
  }
}

// Adds `depth` terms to a patch of sums, which the first block starts at zero.
template <bool kTransposed>
HWY_INLINE void add_to_patch(const float* left, const float* right, int64_t depth, bool is_first,
                             float* patch) {
  constexpr int64_t kRowStride = kTransposed ? 1 : kProductDepth;
  constexpr int64_t kTermStride = kTransposed ? kPaddedRows : 1;
  const SumTag tag;
  Sums sums[kPatchRows * kPatchVectors];
  const auto place = [&](int64_t i) {
    return patch + i / kPatchVectors * kProductSide + i % kPatchVectors * kSumLanes;
  };
  HWY_UNROLL(24)
  for (int64_t i = 0; i < kPatchRows * kPatchVectors; ++i)
    sums[i] = is_first ? hn::Zero(tag) : hn::Load(tag, place(i));
  HWY_UNROLL(2)
  for (int64_t k = 0; k < depth; ++k, left += kTermStride, right += kPatchColumns) {
    HWY_UNROLL(24)
    for (int64_t i = 0; i < kPatchRows * kPatchVectors; ++i) {
      sums[i] = add_term(hn::Set(tag, left[i / kPatchVectors * kRowStride]),
                         hn::Load(tag, right + i % kPatchVectors * kSumLanes), sums[i]);
    }
  }
  HWY_UNROLL(24)
  for (int64_t i = 0; i < kPatchRows * kPatchVectors; ++i) hn::Store(sums[i], tag, place(i));
}

struct ProductTile {
  TilePlace place;
  int64_t rows;
  int64_t columns;
  bool is_triangle;  // only what lies on or below the diagonal is needed
};

template <bool kTransposed>
HWY_NOINLINE void sum_tile(const MatrixProduct& work, const ProductTile tile,
                           ProductScratch& scratch) {
  constexpr int64_t kLeftPanel =
      kTransposed ? kPaddedRows * kPanelDepth : kPatchRows * kProductDepth;
  for (int64_t k = 0; k < work.depth; k += kProductDepth) {
    const int64_t depth = std::min(kProductDepth, work.depth - k);
    if constexpr (kTransposed) {
      pack_panels<kPatchRows, kPaddedRows>(
          {work.left + k * work.rows + tile.place.row, work.rows, depth, tile.rows}, scratch.left);
    } else {
      pack_rows({work.left + tile.place.row * work.depth + k, work.depth, tile.rows, depth},
                scratch.left);
    }
    pack_panels<kPatchColumns, kPatchColumns>(
        {work.right + k * work.columns + tile.place.column, work.columns, depth, tile.columns},
        scratch.right);
    for (int64_t column = 0; column < tile.columns; column += kPatchColumns) {
      for (int64_t panel = tile.is_triangle ? column / kPatchRows : 0;
           panel * kPatchRows < tile.rows; ++panel) {
        add_to_patch<kTransposed>(scratch.left + panel * kLeftPanel,
                                  scratch.right + column * kPanelDepth, depth, k == 0,
                                  scratch.sums + panel * kPatchRows * kProductSide + column);
      }
    }
  }
}

// `work` is a copy, so that the compiler knows that no store changes it.
HWY_INLINE void store_tile(const MatrixProduct work, const ProductTile tile, const float* sums) {
  const int64_t corner = tile.place.row * work.columns + tile.place.column;
  for (int64_t row = 0; row < tile.rows; ++row, sums += kProductSide) {
    const int64_t first = corner + row * work.columns;
    const int64_t count = tile.is_triangle ? row + 1 : tile.columns;
    for (int64_t i = 0; i < count; ++i)
      work.result[first + i] = finished_sum(work, sums[i], first + i);
  }
  if (!work.is_symmetric) return;
  uint16_t* mirror = work.result + tile.place.column * work.columns + tile.place.row;
  for (int64_t column = 0; column < tile.columns; ++column, mirror += work.columns) {
    for (int64_t row = tile.is_triangle ? column + 1 : 0; row < tile.rows; ++row)
      mirror[row] = work.result[corner + row * work.columns + column];
  }
}

}  // namespace

void multiply_tile(const MatrixProduct& work, int64_t side, int64_t index,
                   ProductScratch& scratch) {
  const TilePlace place = tile_place(work, side, index);
  const ProductTile tile{place, std::min(side, work.rows - place.row),
                         std::min(side, work.columns - place.column),
                         work.is_symmetric && place.row == place.column};
  if (work.left_is_transposed) {
    sum_tile<true>(work, tile, scratch);
  } else {
    sum_tile<false>(work, tile, scratch);
  }
  store_tile(work, tile, scratch.sums);
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace optbench::kernels::cpu {

HWY_EXPORT(multiply_tile);

MultiplyTile multiply_tile_at(size_t index) { return HWY_DISPATCH_TABLE(multiply_tile)[index]; }

}  // namespace optbench::kernels::cpu
#endif
