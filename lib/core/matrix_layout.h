// How a tensor is cut into the matrices that a rule such as Muon transforms, each on its own.
#pragma once

#include <cstdint>
#include <vector>

#include "lib/core/shape.h"

namespace optbench {

// One of those matrices. Its row r is `columns` adjacent elements of the flattened tensor, from
// row_starts[r] on.
struct MatrixPart {
  std::vector<int64_t> row_starts;
  int64_t columns = 0;

  int64_t rows() const { return std::ssize(row_starts); }
};

struct MatrixLayout {
  // The tensor is first viewed as a stack of `count` matrices.
  int64_t count = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  // Each is then cut into this many equal blocks of columns.
  int64_t column_blocks = 1;
  // If not empty, the rows are groups that repeat, as a fused QKV weight's are. A group has this
  // many rows of each kind in turn, and the rows of one kind from all groups make one matrix.
  std::vector<int64_t> row_kinds = {};

  std::vector<MatrixPart> parts() const;
  bool operator==(const MatrixLayout&) const = default;
};

// What a shape alone implies: three dimensions are a stack, and more are one matrix, with a row for
// each index of the first. A vector is one row.
MatrixLayout matrix_layout_of(const Shape& shape);

// Throws InputError unless the layout covers exactly `elements`, and divides evenly.
void validate(const MatrixLayout& layout, int64_t elements);

}  // namespace optbench
