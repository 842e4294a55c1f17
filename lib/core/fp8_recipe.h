// Transformer Engine's ways to choose the scales of an FP8 matrix; docs/formats.md gives each rule.
#pragma once

#include <cstdint>
#include <string>

#include "lib/core/shape.h"

namespace optbench {

enum class Fp8Scaling : uint8_t { none, delayed, tensorwise, blockwise, mxfp8 };

// What one scale covers.
struct BlockShape {
  int64_t rows;
  int64_t columns;
};

struct Fp8Recipe {
  Fp8Scaling scaling = Fp8Scaling::none;
  bool hybrid = false;  // gradients in E5M2; weights and activations are always E4M3
  int margin = 0;       // this and the next two are for delayed scaling
  int history_length = 1;
  bool most_recent = true;    // or the largest of the history
  bool square_blocks = true;  // blockwise weights in 128x128, or 1x128 as other operands are

  // Larger than any matrix where one scale covers it all.
  BlockShape block(bool is_weight) const;
  // Of a weight, whose rows are all of its dimensions but the last.
  Shape scale_shape(const Shape& weight) const;
  // Names all that a weight's codes depend on.
  std::string describe() const;

  bool operator==(const Fp8Recipe&) const = default;
};

// Throws InputError.
void validate(const Fp8Recipe& recipe);

BlockShape as_matrix(const Shape& shape);

}  // namespace optbench
