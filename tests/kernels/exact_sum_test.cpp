#include "kernels/exact_sum.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "kernels/grad_norm.h"
#include "lib/reference/norm.h"
#include "tests/support/properties.h"

namespace optbench::test {
namespace {

double by_kernel(const std::vector<float>& values) {
  kernels::ExactSum sum{};
  for (const float value : values) {
    const kernels::SquareDigits square = kernels::square_digits(value);
    for (int i = 0; i < 3; ++i) sum.digit[square.first + i] += square.digit[i];
  }
  return kernels::round_to_double(sum);
}

double by_reference(const std::vector<float>& values) {
  reference::SumOfSquares sum;
  sum.add(values);
  return sum.rounded();
}

TEST(ExactSum, RoundsOnceWithTiesToEven) {
  const double max = std::numeric_limits<float>::max();
  const std::vector<std::pair<std::vector<float>, double>> sums{
      {{}, 0},
      {{3, -4}, 25},
      {{0x1p-149F}, 0x1p-298},
      {{std::numeric_limits<float>::max()}, max * max},
      {{1, 0x1p-27F, 0x1p-27F}, 1},
      {{1, 0x1p-27F, 0x1p-27F, 0x1p-149F}, 1 + 0x1p-52},
      {{1, 0x1p-26F, 0x1p-27F, 0x1p-27F}, 1 + 0x1p-51}};
  for (const auto& [values, expected] : sums) {
    EXPECT_EQ(by_kernel(values), expected);
    EXPECT_EQ(by_reference(values), expected);
  }
}

TEST(ExactSum, EqualsIntegerArithmetic) {
  check_property(200, [] {
    __extension__ unsigned __int128 exact = 0;
    const int exponent = pick_int(-149, 70);
    std::vector<float> values;
    for (int count = pick_int(1, 40); count > 0; --count) {
      const uint64_t integer = static_cast<uint64_t>(pick_int(0, (1 << 24) - 1)) << pick_int(0, 30);
      exact += static_cast<decltype(exact)>(integer) * integer;
      values.push_back(std::ldexp(static_cast<float>(integer), exponent));
    }
    const double expected = std::ldexp(static_cast<double>(exact), 2 * exponent);
    RC_ASSERT(by_kernel(values) == expected);
    RC_ASSERT(by_reference(values) == expected);
  });
}

TEST(ExactSum, ReferenceHoldsManyOfTheLargestSquares) {
  const float value = std::nextafter(2.0F, 0.0F);
  std::vector<float> values(1 << 17, value);
  EXPECT_EQ(by_reference(values), 0x1p17 * value * value);
  values.push_back(0x1p24F);
  EXPECT_EQ(by_reference(values), by_kernel(values));
}

TEST(ExactSum, ReferenceTellsInfinityFromNan) {
  const float infinity = std::numeric_limits<float>::infinity();
  EXPECT_EQ(by_reference({1, -infinity}), infinity);
  EXPECT_TRUE(std::isnan(by_reference({infinity, std::nanf("")})));
}

TEST(ExactSum, IsNeededOnlyNextToARoundingBoundary) {
  const double midpoint = 1 + 0x1p-24;
  EXPECT_TRUE(kernels::needs_exact_sum(midpoint * midpoint, 100, 1));
  EXPECT_TRUE(kernels::needs_exact_sum(midpoint * midpoint * (1 + 100 * 0x1p-53), 100, 1));
  EXPECT_FALSE(kernels::needs_exact_sum(midpoint * midpoint * (1 + 0x1p-40), 100, 1));
  EXPECT_FALSE(kernels::needs_exact_sum(0, 100, 1));
  EXPECT_FALSE(kernels::needs_exact_sum(std::numeric_limits<double>::infinity(), 100, 1));
}

}  // namespace
}  // namespace optbench::test
