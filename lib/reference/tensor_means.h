// What a rule such as Adafactor or LAMB needs to know of a whole tensor to update one element.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "lib/core/shape.h"

namespace optbench::reference {

// A tensor of two or more dimensions, as a stack of matrices of its last two.
struct Stack {
  explicit Stack(const Shape& shape);

  int64_t row_of(int64_t element) const { return element / columns; }
  int64_t matrix_of(int64_t element) const { return row_of(element) / rows; }
  int64_t column_of(int64_t element) const {
    return matrix_of(element) * columns + element % columns;
  }

  int64_t count = 1;
  int64_t rows = 1;
  int64_t columns = 1;
};

// Means over the logical tensor, in double. Below, p is the weight before the step, and d the
// rule's direction, which has neither a step size nor a decay. What could not be measured is NaN,
// or empty.
struct TensorMeans {
  int64_t elements = 0;
  double weights = 0;     // of p^2
  double directions = 0;  // of d^2
  double products = 0;    // of d p
  double magnitudes = 0;  // of what d^2 would be if its terms did not cancel
  double squares = 0;     // of the squares that the rule forms and averages, which may overflow
  // A relative error in `directions`, where the recorder took d from moments that were rounded.
  double slack = 0;
  double clip = 1;  // the optimizer's own clip factor, as d has it

  // Of the squares of the unscaled gradient, for each row, each column and each matrix of a Stack.
  std::vector<double> rows;
  std::vector<double> columns;
  std::vector<double> matrices;
  std::vector<double> old_rows;  // for each matrix, of the row moment before the step

  // Where the values at hand are not the whole tensor: the logical index of each of them.
  std::function<int64_t(int64_t)> logical;
  // Where they are of a shard: the means that a rank would find in that shard alone.
  std::shared_ptr<const TensorMeans> of_shard;

  int64_t element_at(size_t index) const {
    return logical ? logical(static_cast<int64_t>(index)) : static_cast<int64_t>(index);
  }
};

// The mean of each of `parts` equal runs of the values.
std::vector<double> means_of_parts(std::span<const double> values, int64_t parts);

}  // namespace optbench::reference
