#include "lib/core/fp8_recipe.h"

#include <fmt/format.h>

#include "lib/core/errors.h"

namespace optbench {

BlockShape Fp8Recipe::block(bool is_weight) const {
  if (scaling == Fp8Scaling::mxfp8) return {1, 32};
  if (scaling == Fp8Scaling::blockwise) return {is_weight && square_blocks ? 128 : 1, 128};
  return {kMaxElements, kMaxElements};
}

Shape Fp8Recipe::scale_shape(const Shape& weight) const {
  const BlockShape matrix = as_matrix(weight);
  return {ceil_div(matrix.rows, block(true).rows), ceil_div(matrix.columns, block(true).columns)};
}

std::string Fp8Recipe::describe() const {
  switch (scaling) {
    case Fp8Scaling::delayed:
      return fmt::format("delayed, margin {}, {} of {}", margin,
                         most_recent ? "most recent" : "max", history_length);
    case Fp8Scaling::tensorwise:
      return "tensorwise";
    case Fp8Scaling::blockwise:
      return square_blocks ? "blockwise 128x128" : "blockwise 1x128";
    case Fp8Scaling::mxfp8:
      return "mxfp8";
    default:
      return "none";
  }
}

void validate(const Fp8Recipe& recipe) {
  if (recipe.margin < 0 || recipe.margin > 64)
    throw InputError(fmt::format("the FP8 margin must be from 0 to 64, not {}", recipe.margin));
  if (recipe.history_length < 1 || recipe.history_length > 65536) {
    throw InputError(fmt::format("the FP8 history must have from 1 to 65,536 slots, not {}",
                                 recipe.history_length));
  }
}

BlockShape as_matrix(const Shape& shape) {
  if (shape.empty()) return {1, 1};
  return {element_count({shape.begin(), shape.end() - 1}), shape.back()};
}

}  // namespace optbench
