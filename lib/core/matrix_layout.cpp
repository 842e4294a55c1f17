#include "lib/core/matrix_layout.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "lib/core/errors.h"

namespace optbench {
namespace {

// The sum of this many lengths cannot overflow.
constexpr size_t kMostRowKinds = 4096;

}  // namespace

std::vector<MatrixPart> MatrixLayout::parts() const {
  std::vector<MatrixPart> all;
  if (rows == 0 || columns == 0) return all;
  const std::vector<int64_t> kinds = row_kinds.empty() ? std::vector{rows} : row_kinds;
  const int64_t group = std::accumulate(kinds.begin(), kinds.end(), int64_t{0});
  const int64_t width = columns / column_blocks;
  for (int64_t block = 0; block < count * column_blocks; ++block) {
    int64_t corner = block / column_blocks * rows * columns + block % column_blocks * width;
    for (const int64_t length : kinds) {
      MatrixPart& part = all.emplace_back(MatrixPart{{}, width});
      for (int64_t row = 0; row < rows / group * length; ++row)
        part.row_starts.push_back(corner + (row / length * group + row % length) * columns);
      corner += length * columns;
    }
  }
  return all;
}

MatrixLayout matrix_layout_of(const Shape& shape) {
  if (shape.size() < 2) return {1, 1, element_count(shape)};
  if (shape.size() == 3) return {shape[0], shape[1], shape[2]};
  return {1, shape[0], element_count({shape.begin() + 1, shape.end()})};
}

void validate(const MatrixLayout& layout, int64_t elements) {
  const Shape view{layout.count, layout.rows, layout.columns};
  if (element_count(view) != elements)
    throw InputError(fmt::format("matrices of {} are not {} elements", to_text(view), elements));
  if (layout.column_blocks < 1 || layout.columns % layout.column_blocks != 0)
    throw InputError(fmt::format("{} columns do not make {} equal blocks", layout.columns,
                                 layout.column_blocks));
  const std::vector<int64_t>& kinds = layout.row_kinds;
  if (kinds.empty()) return;
  const bool fits = kinds.size() <= kMostRowKinds && std::ranges::all_of(kinds, [&](int64_t rows) {
                      return rows > 0 && rows <= layout.rows;
                    });
  if (!fits || layout.rows % std::accumulate(kinds.begin(), kinds.end(), int64_t{0}) != 0)
    throw InputError(
        fmt::format("{} rows do not make groups of {}", layout.rows, fmt::join(kinds, " + ")));
}

}  // namespace optbench
