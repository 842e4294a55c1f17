#include "lib/workload/gradients.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "lib/workload/distributions.h"
#include "lib/workload/weights.h"
#include "tests/support/dot.h"
#include "tests/support/format_table.h"

namespace optbench::test {
namespace {

using workload::GradientPattern;

constexpr size_t kSide = 256;
constexpr size_t kCount = kSide * kSide;

const workload::Model& square() {
  static const workload::Model model = workload::load_model("256x256");
  return model;
}

std::vector<float> gradient(GradientPattern pattern, int64_t iteration, uint64_t seed = 0) {
  std::vector<float> values(kCount);
  workload::Gradients(square(), pattern, seed, 1000).fill_leaf(iteration, 0, {}, {}, values);
  return values;
}

double norm(const std::vector<float>& values) { return std::sqrt(dot(values, values)); }

double correlation(const std::vector<float>& a, const std::vector<float>& b) {
  return dot(a, b) / norm(a) / norm(b);
}

TEST(Distributions, NormalValuesFollowTheNormalCurve) {
  std::vector<float> values(1 << 18);
  workload::fill_normal({0, reference::Purpose::weight_radius, 0, 0},
                        {0, reference::Purpose::weight_angle, 0, 0}, 0, 1, values);
  for (const double point : {-3.0, -2.0, -1.0, -0.3, 0.0, 0.5, 1.5, 3.5}) {
    const double expected = std::erfc(-point / std::sqrt(2)) / 2;
    const auto count = static_cast<double>(values.size());
    const auto below =
        std::count_if(values.begin(), values.end(), [&](float value) { return value < point; });
    EXPECT_NEAR(static_cast<double>(below) / count, expected,
                4 * std::sqrt(expected * (1 - expected) / count))
        << point;
  }
}

TEST(Distributions, ExponentialAgreesWithTheCLibrary) {
  for (int tenth = -120; tenth <= 120; ++tenth) {
    const float x = static_cast<float>(tenth) / 10;
    float value = 1;
    workload::multiply_by_exp({&x, 1}, {&value, 1});
    EXPECT_NEAR(value / std::exp(x), 1, 1e-5) << x;
  }
}

TEST(Weights, HaveADeviationOfTwoHundredths) {
  std::vector<float> values(kCount);
  workload::Weights(square(), workload::WeightPattern::model, 0).fill(0, 0, values);
  EXPECT_NEAR(norm(values) / kSide, 0.02, 3e-4);
}

TEST(Gradients, StartAtANormOfAHalf) {
  for (const auto pattern :
       {GradientPattern::gaussian, GradientPattern::uniform, GradientPattern::decaying,
        GradientPattern::spiky, GradientPattern::noise}) {
    EXPECT_NEAR(norm(gradient(pattern, 1)), 0.5, 0.01);
  }
  EXPECT_NEAR(norm(gradient(GradientPattern::sparse, 1)), 0.5, 0.06);
}

TEST(Gradients, AreTheSameHoweverTheyAreCut) {
  for (int pattern = 0; pattern <= static_cast<int>(GradientPattern::nonfinite); ++pattern) {
    const workload::Gradients source(square(), static_cast<GradientPattern>(pattern), 0, 1000);
    std::vector<float> pieces(kCount);
    for (size_t begin = 0; begin < kCount; begin += 777) {
      source.fill_leaf(1, 0, {}, {.first = static_cast<int64_t>(begin)},
                       std::span(pieces).subspan(begin, std::min<size_t>(777, kCount - begin)));
    }
    EXPECT_EQ(first_difference(pieces, gradient(static_cast<GradientPattern>(pattern), 1)), -1)
        << pattern;
  }
}

TEST(Gradients, ShareOnlyTheirSignalBetweenStepsAndNothingBetweenSeeds) {
  const std::vector<float> first = gradient(GradientPattern::gaussian, 1);
  EXPECT_NEAR(correlation(first, gradient(GradientPattern::gaussian, 2)), 0.09 / 1.09, 0.016);
  EXPECT_NEAR(correlation(first, gradient(GradientPattern::gaussian, 1, 1)), 0, 0.016);
  EXPECT_NEAR(correlation(gradient(GradientPattern::noise, 1), gradient(GradientPattern::noise, 2)),
              0, 0.016);
}

TEST(Gradients, WideScalesAreLogNormalWithSigmaTwoAndFixed) {
  const auto log_scales = [](int64_t iteration) {
    std::vector<float> values = gradient(GradientPattern::wide, iteration);
    const std::vector<float> plain = gradient(GradientPattern::gaussian, iteration);
    for (size_t i = 0; i < kCount; ++i) values[i] = std::log(values[i] / plain[i]) + 4;
    return values;
  };
  EXPECT_NEAR(norm(log_scales(1)) / kSide, 2, 0.03);
  EXPECT_GT(correlation(log_scales(1), log_scales(2)), 0.9999);
}

TEST(Gradients, DecayingShrinksThirtyFold) {
  EXPECT_NEAR(norm(gradient(GradientPattern::gaussian, 1000)) /
                  norm(gradient(GradientPattern::decaying, 1000)),
              30, 0.01);
}

TEST(Gradients, SparseHasTheSameDeadRowsAtEveryStep) {
  const auto dead_rows = [](int64_t iteration) {
    const std::vector<float> values = gradient(GradientPattern::sparse, iteration);
    std::vector<bool> dead;
    for (const float* row = values.data(); row != values.data() + kCount; row += kSide) {
      dead.push_back(std::count(row, row + kSide, 0.0F) == kSide);
    }
    return dead;
  };
  const std::vector<bool> dead = dead_rows(1);
  EXPECT_NEAR(static_cast<double>(std::count(dead.begin(), dead.end(), true)), 128, 32);
  EXPECT_EQ(dead, dead_rows(9));
}

TEST(Gradients, SpikyBurstsOnceIn64Steps) {
  std::vector<double> bursts;
  for (int64_t iteration = 1; iteration <= 64; ++iteration) {
    const double size = norm(gradient(GradientPattern::spiky, iteration));
    if (size > 0.6) bursts.push_back(size);
  }
  ASSERT_EQ(bursts.size(), 1);
  EXPECT_NEAR(bursts[0], 0.5 * 1000 / 8, 8);
}

}  // namespace
}  // namespace optbench::test
