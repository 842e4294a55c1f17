// The matrix product and the Newton-Schulz iteration, on every back end.
#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <random>

#include "lib/backend/device_arrays.h"
#include "lib/core/errors.h"
#include "lib/optim/newton_schulz.h"
#include "lib/reference/newton_schulz.h"
#include "lib/reference/rounding.h"
#include "tests/backend/targets.h"

namespace optbench::test {
namespace {

using kernels::Gemm;
using reference::Matrix;
using Codes = std::vector<uint16_t>;

constexpr uint16_t kNanCode = 0x7FC0;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
const std::vector<NewtonSchulzStep> kTwoSteps{{4.0848, -6.8946, 2.927}, {3.4445, -4.775, 2.0315}};

Codes codes_of(std::vector<float> values) {
  reference::round_nearest(DType::bf16, values);
  Codes codes;
  for (const float value : values) {
    codes.push_back(
        std::isnan(value) ? kNanCode : static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16));
  }
  return codes;
}

// Values of either sign, with exponents from `least` to `most`.
Matrix random_matrix(int64_t rows, int64_t columns, int least = -4, int most = 0) {
  static std::minstd_rand draw;  // NOLINT(cert-msc32-c,cert-msc51-cpp): a failure must repeat
  Matrix matrix{rows, columns, std::vector<float>(static_cast<size_t>(rows * columns))};
  for (float& value : matrix.values) {
    const int exponent = least + static_cast<int>(draw() % static_cast<unsigned>(most - least + 1));
    value = std::ldexp(static_cast<float>(draw()) * 0x1p-30F - 1, exponent);
  }
  return matrix;
}

Matrix random_bf16(int64_t rows, int64_t columns, int least = -4, int most = 0) {
  Matrix matrix = random_matrix(rows, columns, least, most);
  reference::round_nearest(DType::bf16, matrix.values);
  return matrix;
}

class Matrices : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    backend_ = GetParam().make();
    if (!backend_) GTEST_SKIP() << "this machine has no usable GPU";
  }

  // `work` gives the options. A guard before and after the result must stay as it is.
  Codes product(const Matrix& left, const Matrix& right, kernels::MatrixProduct work = {},
                const Matrix* addend = nullptr) const {
    constexpr size_t kGuard = 33;
    backend::DeviceArrays arrays(*backend_);
    const Codes lefts = codes_of((work.left_is_transposed ? left.transposed() : left).values);
    const Codes rights = codes_of(right.values);
    Codes result(static_cast<size_t>(left.rows * right.columns) + 2 * kGuard, 0xABCD);
    uint16_t* guarded = arrays.copy(result);
    work.rows = left.rows;
    work.columns = right.columns;
    work.depth = left.columns;
    work.left = arrays.copy(lefts);
    work.right = lefts == rights ? work.left : arrays.copy(rights);
    work.addend = addend != nullptr ? arrays.copy(codes_of(addend->values)) : nullptr;
    work.result = guarded + kGuard;
    backend_->multiply(work);
    backend_->download(guarded, result.size() * sizeof(uint16_t), result.data());
    EXPECT_EQ(std::count(result.begin(), result.begin() + kGuard, 0xABCD), kGuard);
    EXPECT_EQ(std::count(result.end() - kGuard, result.end(), 0xABCD), kGuard);
    return {result.begin() + kGuard, result.end() - kGuard};
  }

  // Of one row and one column.
  uint16_t dot(const std::vector<float>& row, const std::vector<float>& column,
               float factor = 1) const {
    const Matrix left{1, std::ssize(row), row};
    const Matrix right{std::ssize(column), 1, column};
    const uint16_t code = product(left, right, {.product_factor = factor}).at(0);
    const float expected = factor * reference::ordered_product(left, right).values[0];
    EXPECT_EQ(code, codes_of({expected})[0]) << "the reference differs";
    return code;
  }

  std::vector<float> orthogonalised(Matrix matrix, double eps = 1e-15, Gemm gemm = Gemm::ordered,
                                    optim::MatrixShards* shards = nullptr) const {
    optim::NewtonSchulzRoom room;
    room.fit(matrix.rows, matrix.columns);
    if (shards != nullptr) room.fit_shard(matrix.rows, matrix.columns, shards->splits_rows());
    optim::NewtonSchulz iteration(*backend_, gemm, room);
    backend::DeviceArrays arrays(*backend_);
    float* values = arrays.copy(matrix.values);
    iteration.orthogonalise(values, matrix.rows, matrix.columns, kTwoSteps, eps, shards);
    backend_->download(values, matrix.values.size() * sizeof(float), matrix.values.data());
    return matrix.values;
  }

  void expect_the_reference(const Matrix& matrix, double eps = 1e-15) const {
    EXPECT_EQ(codes_of(orthogonalised(matrix, eps)),
              codes_of(reference::orthogonalised(matrix, kTwoSteps, eps).values))
        << matrix.rows << "x" << matrix.columns;
  }

  std::shared_ptr<backend::Backend> backend_;
};

// The addend cancels the sum's leading bits, so that the result shows the last bits of the fp32
// sum, and with them the order of its terms.
TEST_P(Matrices, AProductsSumsEqualTheReferencesAcrossEveryEdgeOfATile) {
  for (const auto& [rows, columns, depth] : std::vector<std::array<int64_t, 3>>{
           {1, 1, 1}, {7, 17, 389}, {67, 5, 192}, {3, 197, 19}, {770, 2, 3}, {2, 1540, 2}}) {
    const Matrix left = random_bf16(rows, depth, -12);
    const Matrix right = random_bf16(depth, columns, -12);
    Matrix sums = reference::ordered_product(left, right);
    Matrix addend = sums;
    reference::round_nearest(DType::bf16, addend.values);
    for (size_t i = 0; i < sums.values.size(); ++i)
      sums.values[i] = 3 * sums.values[i] + -3 * addend.values[i];
    for (const bool transposed : {false, true}) {
      EXPECT_EQ(
          product(left, right,
                  {.left_is_transposed = transposed, .product_factor = 3, .addend_factor = -3},
                  &addend),
          codes_of(sums.values))
          << rows << "x" << columns << "x" << depth;
    }
  }
}

TEST_P(Matrices, ASymmetricProductEqualsTheWholeOne) {
  for (const auto& [side, depth] : {std::pair{1, 3}, {13, 195}, {133, 3}}) {
    const Matrix x = random_bf16(side, depth);
    const Codes whole = codes_of(reference::ordered_product(x, x.transposed()).values);
    for (const bool transposed : {false, true}) {
      EXPECT_EQ(
          product(x, x.transposed(), {.left_is_transposed = transposed, .is_symmetric = true}),
          whole);
    }
  }
}

TEST_P(Matrices, TermsAreAddedInOrder) {
  EXPECT_EQ(dot({0x1p24F, 1, -0x1p24F}, {1, 1, 1}), 0);
  EXPECT_EQ(dot({0x1p24F, -0x1p24F, 1}, {1, 1, 1}), codes_of({1})[0]);
}

TEST_P(Matrices, ATermIsNotRoundedWhereItUnderflowsOrOverflows) {
  // 1 + 1/2 of the least subnormal ties to 2. The half alone would round to 0.
  EXPECT_EQ(dot({0x1p-75F, 0x1p-75F}, {0x1p-74F, 0x1p-75F}, 0x1p100F), codes_of({0x1p-48F})[0]);
  EXPECT_EQ(dot({-0x1p64F, 0x1p64F}, {0x1p63F, 0x1p64F}), codes_of({0x1p127F})[0]);
  EXPECT_EQ(dot({0x1p64F, -0x1p64F}, {0x1p64F, 0x1p64F}), codes_of({kInfinity})[0]);
  EXPECT_EQ(dot({-0x1p-100F}, {0x1p-100F}), 0x8000);
  EXPECT_EQ(dot({-1}, {0}), 0);
  EXPECT_EQ(dot({0x1p-133F}, {0x1p100F}), codes_of({0x1p-33F})[0]);
  for (const auto& [least, most] : {std::pair{-78, -70}, {60, 65}}) {
    const Matrix left = random_bf16(7, 21, least, most);
    const Matrix right = random_bf16(21, 18, least, most);
    const float factor = least < 0 ? 0x1p100F : 1;
    Matrix sums = reference::ordered_product(left, right);
    for (float& sum : sums.values) sum *= factor;
    EXPECT_EQ(product(left, right, {.product_factor = factor}), codes_of(sums.values));
  }
}

TEST_P(Matrices, EveryNanHasOneCode) {
  EXPECT_EQ(dot({kInfinity}, {0}), kNanCode);
  EXPECT_EQ(dot({kInfinity, kInfinity}, {1, -1}), kNanCode);
  EXPECT_EQ(dot({std::nanf(""), 1}, {-1, 1}), kNanCode);
}

TEST_P(Matrices, TheIterationEqualsTheReference) {
  for (const auto& [rows, columns] : {std::pair{1, 1}, {1, 9}, {9, 1}, {17, 17}, {35, 6}, {5, 831}})
    expect_the_reference(random_matrix(rows, columns));
}

TEST_P(Matrices, TheIterationEqualsTheReferenceOnEdgeValues) {
  expect_the_reference(random_matrix(5, 9, -140, 0));
  expect_the_reference(random_matrix(5, 9, -149, -135), 0);
  expect_the_reference(random_matrix(5, 9, -40, -36), 1e-7);
  expect_the_reference(random_matrix(5, 9, 120, 127));
  for (const float value : {0.0F, kInfinity, std::nanf("")})
    expect_the_reference({2, 3, {0, 0, value, 0, 0, 0}});
}

// Stands for four ranks that hold the same block, so that each sum is exactly four times a part.
class EqualShards final : public optim::MatrixShards {
 public:
  EqualShards(backend::Backend& backend, bool of_rows) : backend_(backend), of_rows_(of_rows) {}

  bool splits_rows() const override { return of_rows_; }
  double sum(double squares) override { return 4 * squares; }
  void sum(uint16_t* codes, int64_t count) override {
    backend_.accumulate(
        {.codec = kernels::Codec::bf16, .sums = codes, .length = count, .factor = 4});
  }

 private:
  backend::Backend& backend_;
  bool of_rows_;
};

// Four equal blocks have half of the one block's X, and its A. The block is tall, so that only the
// split decides which way it is turned.
TEST_P(Matrices, ShardsSumTheNormAndEachGramMatrixOverTheSplitDimension) {
  const Matrix block = random_matrix(6, 4);
  // Columns of zeros change no sum, and keep the reference from turning the block.
  Matrix padded = block.transposed();
  padded.rows = 6;
  padded.values.resize(36);
  Matrix expected = reference::orthogonalised(padded.transposed(), kTwoSteps, 0).transposed();
  expected.rows = 4;
  expected.values.resize(24);
  for (float& value : expected.values) value /= 2;

  EqualShards columns(*backend_, false);
  EXPECT_EQ(orthogonalised(block, 0, Gemm::ordered, &columns), expected.transposed().values);
  EqualShards rows(*backend_, true);
  EXPECT_EQ(orthogonalised(block.transposed(), 0, Gemm::ordered, &rows), expected.values);
}

// Sums of small integers are exact in any order, so there a native product has the reference's
// bits.
TEST_P(Matrices, ANativeProductIsRightOrSaysThatItsLibraryIsMissing) {
  const std::string problem =
      resource_problem([&] { backend_->prepare_products(Gemm::native, 1); });
  if (!problem.empty()) {
    EXPECT_THAT(problem, testing::ContainsRegex("--gemm native needs lib.*--gemm ordered"));
    GTEST_SKIP() << problem;
  }
  const auto integers = [](int64_t rows, int64_t columns) {
    Matrix matrix = random_matrix(rows, columns, 2, 2);
    for (float& value : matrix.values) value = std::round(value) + 0.0F;
    return matrix;
  };
  const Matrix left = integers(37, 21);
  for (const bool symmetric : {false, true}) {
    const Matrix right = symmetric ? left.transposed() : integers(21, 50);
    const Matrix addend{
        37, right.columns,
        symmetric ? std::vector<float>(size_t{37} * 37, 3) : integers(37, 50).values};
    Matrix sums = reference::ordered_product(left, right);
    for (size_t i = 0; i < sums.values.size(); ++i)
      sums.values[i] = 2 * sums.values[i] + 5 * addend.values[i];
    for (const bool transposed : {false, true}) {
      EXPECT_EQ(product(left, right,
                        {.left_is_transposed = transposed,
                         .product_factor = 2,
                         .addend_factor = 5,
                         .is_symmetric = symmetric,
                         .gemm = Gemm::native},
                        &addend),
                codes_of(sums.values));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, Matrices, testing::ValuesIn(targets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace optbench::test
