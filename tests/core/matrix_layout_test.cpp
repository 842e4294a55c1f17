#include "lib/core/matrix_layout.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/support/refusal.h"

namespace optbench::test {
namespace {

using Starts = std::vector<int64_t>;

TEST(MatrixLayout, GathersEachKindOfRowOverItsGroups) {
  const std::vector<MatrixPart> parts = MatrixLayout{1, 8, 10, 1, {2, 1, 1}}.parts();
  ASSERT_EQ(parts.size(), 3U);
  EXPECT_EQ(parts[0].row_starts, (Starts{0, 10, 40, 50}));
  EXPECT_EQ(parts[1].row_starts, (Starts{20, 60}));
  EXPECT_EQ(parts[2].row_starts, (Starts{30, 70}));
}

TEST(MatrixLayout, CutsEachMatrixOfAStackIntoBlocksOfColumns) {
  const std::vector<MatrixPart> parts = MatrixLayout{2, 2, 6, 2}.parts();
  ASSERT_EQ(parts.size(), 4U);
  EXPECT_EQ(parts[3].row_starts, (Starts{15, 21}));
  EXPECT_EQ(parts[3].columns, 3);
}

TEST(MatrixLayout, MustDivideItsTensorEvenly) {
  const auto why = [](const MatrixLayout& layout) {
    return refusal([&] { validate(layout, 48); });
  };
  EXPECT_THAT(why({1, 8, 5}), testing::HasSubstr("are not 48 elements"));
  EXPECT_THAT(why({1, 8, 6, 4}), testing::HasSubstr("4 equal blocks"));
  EXPECT_THAT(why({1, 8, 6, 0}), testing::HasSubstr("0 equal blocks"));
  EXPECT_THAT(why({1, 8, 6, 1, {2, 1}}), testing::HasSubstr("groups of 2 + 1"));
  EXPECT_THAT(why({1, 8, 6, 1, {4, 0}}), testing::HasSubstr("groups of 4 + 0"));
  EXPECT_NO_THROW(validate(MatrixLayout{1, 8, 6, 2, {2, 1, 1}}, 48));
}

}  // namespace
}  // namespace optbench::test
