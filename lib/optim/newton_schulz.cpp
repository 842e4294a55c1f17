#include "lib/optim/newton_schulz.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "lib/core/shape.h"

namespace optbench::optim {
namespace {

constexpr size_t kSquareLaneBytes = kernels::kSquareLanes * sizeof(double);

// Rounded up to 64 bytes, so that the array after this one is aligned.
int64_t aligned_codes(int64_t count) { return ceil_div(count, 32) * 32; }

}  // namespace

void NewtonSchulzRoom::fit(int64_t rows, int64_t columns) {
  fit_shard(rows, columns, rows > columns);
}

void NewtonSchulzRoom::fit_shard(int64_t rows, int64_t columns, bool splits_rows) {
  elements = std::max(elements, rows * columns);
  side = std::max(side, splits_rows ? columns : rows);
}

size_t NewtonSchulzRoom::bytes() const {
  const int64_t codes = 2 * aligned_codes(elements) + 2 * aligned_codes(side * side);
  return kSquareLaneBytes + static_cast<size_t>(codes) * sizeof(uint16_t);
}

NewtonSchulz::NewtonSchulz(backend::Backend& backend, kernels::Gemm gemm,
                           const NewtonSchulzRoom& room)
    : backend_(backend), gemm_(gemm), room_(room), memory_(backend.allocate(room.bytes())) {
  backend_.prepare_products(gemm, std::max(room.elements, room.side * room.side));
}

// The iteration runs on Y = X', as A = Y' Y and Y = a Y + Y B. The sums and their order are those
// of the usual form, and no product has to transpose its right operand.
void NewtonSchulz::orthogonalise(float* matrix, int64_t rows, int64_t columns,
                                 std::span<const NewtonSchulzStep> steps, double eps,
                                 MatrixShards* shards) {
  if (rows * columns == 0) return;
  const bool sums_rows = shards != nullptr ? shards->splits_rows() : rows > columns;
  const int64_t length = sums_rows ? rows : columns;
  const int64_t side = sums_rows ? columns : rows;
  if (rows * columns > room_.elements || side > room_.side)
    throw std::logic_error("the Newton-Schulz iteration has no room for this matrix");

  auto* y = reinterpret_cast<uint16_t*>(memory_.get() + kSquareLaneBytes);
  uint16_t* next_y = y + aligned_codes(room_.elements);
  uint16_t* gram = next_y + aligned_codes(room_.elements);
  uint16_t* polynomial = gram + aligned_codes(room_.side * room_.side);
  kernels::MatrixCast cast{.rows = rows,
                           .columns = columns,
                           .codes = y,
                           .is_transposed = !sums_rows,
                           .squares = reinterpret_cast<double*>(memory_.get()),
                           .least_norm = static_cast<float>(eps)};
  cast.values = matrix;
  backend_.cast_matrix(cast, kernels::MatrixPass::measure);
  if (shards != nullptr) {
    double squares = 0;
    backend_.download(cast.squares, sizeof squares, &squares);
    squares = shards->sum(squares);
    backend_.upload(&squares, sizeof squares, cast.squares);
  }
  backend_.cast_matrix(cast, kernels::MatrixPass::normalise);

  for (const NewtonSchulzStep& step : steps) {
    backend_.multiply({.rows = side,
                       .columns = side,
                       .depth = length,
                       .left = y,
                       .left_is_transposed = true,
                       .right = y,
                       .result = gram,
                       .is_symmetric = true,
                       .gemm = gemm_});
    if (shards != nullptr) shards->sum(gram, side * side);
    backend_.multiply({.rows = side,
                       .columns = side,
                       .depth = side,
                       .left = gram,
                       .left_is_transposed = true,
                       .right = gram,
                       .addend = gram,
                       .result = polynomial,
                       .product_factor = static_cast<float>(step.c),
                       .addend_factor = static_cast<float>(step.b),
                       .is_symmetric = true,
                       .gemm = gemm_});
    backend_.multiply({.rows = length,
                       .columns = side,
                       .depth = side,
                       .left = y,
                       .right = polynomial,
                       .addend = y,
                       .result = next_y,
                       .addend_factor = static_cast<float>(step.a),
                       .gemm = gemm_});
    std::swap(y, next_y);
  }
  cast.codes = y;
  backend_.cast_matrix(cast, kernels::MatrixPass::widen);
}

}  // namespace optbench::optim
