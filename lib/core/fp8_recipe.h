// Transformer Engine's ways to choose the scales of an FP8 matrix; lib/reference/fp8.cpp has each.
#pragma once

#include <cstdint>
#include <string>

#include "lib/core/shape.h"

namespace optbench {

enum class Fp8Scaling : uint8_t { none, delayed, tensorwise, blockwise, mxfp8 };

// The rows and columns of the elements that share one scale.
struct BlockShape {
  int64_t rows;
  int64_t columns;
};

struct Fp8Recipe {
  Fp8Scaling scaling = Fp8Scaling::none;
  bool hybrid = false;  // gradients in E5M2; weights and activations are always E4M3
  int margin = 0;       // margin, history_length and most_recent apply to delayed scaling only
  int history_length = 1;
  bool most_recent = true;    // false: scale by the largest maximum in the history
  bool square_blocks = true;  // blockwise weights use 128x128 blocks; false: 1x128

  // Where one scale covers a whole matrix, the block returned is larger than any matrix.
  BlockShape block(bool is_weight) const;
  // The shape of a weight's array of scales. All dimensions but the last count as rows.
  Shape scale_shape(const Shape& weight) const;
  // Names every setting that affects a weight's codes; checkpoints compare this text.
  std::string describe() const;

  bool operator==(const Fp8Recipe&) const = default;
};

// Throws InputError for a margin or history length that is out of range.
void validate(const Fp8Recipe& recipe);

BlockShape as_matrix(const Shape& shape);

}  // namespace optbench
