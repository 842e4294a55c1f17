// The iteration, where bf16() rounds to nearest even and X is transposed if it is tall:
//
//   X = bf16(U / max(norm(U), eps))
//   for each step's a, b and c:   A = bf16(X X');  B = bf16(c A A + b A);  X = bf16(B X + a X)
//
// Each element of a product starts at +0, and takes its terms in the order of their index, each by
// one fused multiply-add in fp32. That is the only fused operation in any update. It means that a
// term which underflows or overflows is not rounded on its own.
//
// A NaN or an infinity in U makes all of X NaN. A U of zeros gives zeros, or NaNs if eps is 0.
#include "lib/reference/newton_schulz.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "lib/core/host/vectorised.h"
#include "lib/reference/rounding.h"

namespace optbench::reference {
namespace {

// Whether every product of two such values is a normal fp32 number or zero, and so is exact.
bool has_exact_products(const Matrix& matrix) {
  return std::ranges::all_of(matrix.values, [](float value) {
    return value == 0 || (std::fabs(value) >= 0x1p-63F && std::fabs(value) < 0x1p63F);
  });
}

// The columns are taken a strip at a time, so that the strip stays in the cache for all rows.
template <class AddTerm>
void sum_terms(const Matrix& left, const Matrix& right, AddTerm add_term, Matrix& product) {
  constexpr int64_t kStrip = 64;
  std::vector<std::array<float, kStrip>> strip(static_cast<size_t>(right.rows));
  for (int64_t first = 0; first < right.columns; first += kStrip) {
    const int64_t width = std::min(kStrip, right.columns - first);
    for (int64_t k = 0; k < right.rows; ++k)
      std::copy_n(&right.values[k * right.columns + first], width, strip[k].begin());
    for (int64_t row = 0; row < left.rows; ++row) {
      std::array<float, kStrip> sums{};
      for (int64_t k = 0; k < left.columns; ++k) {
        const float factor = left.values[row * left.columns + k];
        for (int64_t j = 0; j < kStrip; ++j) sums[j] = add_term(factor, strip[k][j], sums[j]);
      }
      std::copy_n(sums.begin(), width, &product.values[row * right.columns + first]);
    }
  }
}

OPTBENCH_VECTORISED void sum_exact_terms(const Matrix& left, const Matrix& right, Matrix& product) {
  sum_terms(
      left, right, [](float a, float b, float sum) { return sum + a * b; }, product);
}

OPTBENCH_VECTORISED void sum_fused_terms(const Matrix& left, const Matrix& right, Matrix& product) {
  sum_terms(
      left, right, [](float a, float b, float sum) { return std::fma(a, b, sum); }, product);
}

float frobenius_norm(const Matrix& matrix) {
  std::vector<double> lanes(4096);
  for (size_t i = 0; i < matrix.values.size(); ++i) {
    const double value = matrix.values[i];
    lanes[i % 4096] += value * value;
  }
  for (size_t half = lanes.size() / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) lanes[i] += lanes[half + i];
  }
  return static_cast<float>(std::sqrt(lanes[0]));
}

Matrix in_bf16(Matrix matrix) {
  round_nearest(DType::bf16, matrix.values);
  return matrix;
}

// p P + q Q
Matrix blend(double p, Matrix first, double q, const Matrix& second) {
  for (size_t i = 0; i < first.values.size(); ++i) {
    first.values[i] =
        static_cast<float>(p) * first.values[i] + static_cast<float>(q) * second.values[i];
  }
  return first;
}

}  // namespace

Matrix Matrix::transposed() const {
  Matrix turned{columns, rows, std::vector<float>(values.size())};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column)
      turned.values[column * rows + row] = values[row * columns + column];
  }
  return turned;
}

Matrix ordered_product(const Matrix& left, const Matrix& right) {
  Matrix product{left.rows, right.columns,
                 std::vector<float>(static_cast<size_t>(left.rows * right.columns))};
  // Where it gives the same bits, the plain sum is much the faster on a processor with no FMA.
  if (has_exact_products(left) && has_exact_products(right)) {
    sum_exact_terms(left, right, product);
  } else {
    sum_fused_terms(left, right, product);
  }
  return product;
}

Matrix orthogonalised(const Matrix& direction, std::span<const NewtonSchulzStep> steps,
                      double eps) {
  const float divisor = std::max(frobenius_norm(direction), static_cast<float>(eps));
  const bool is_tall = direction.rows > direction.columns;
  Matrix x = is_tall ? direction.transposed() : direction;
  for (float& value : x.values) value /= divisor;
  x = in_bf16(std::move(x));
  for (const NewtonSchulzStep& step : steps) {
    const Matrix a = in_bf16(ordered_product(x, x.transposed()));
    const Matrix b = in_bf16(blend(step.c, ordered_product(a, a), step.b, a));
    x = in_bf16(blend(1, ordered_product(b, x), step.a, x));
  }
  return is_tall ? x.transposed() : x;
}

}  // namespace optbench::reference
