// What every_rule_test.cpp cannot show of Adafactor in the library.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "lib/backend/cpu_backend.h"
#include "lib/reference/update_rules.h"
#include "tests/backend/targets.h"
#include "tests/support/device_model.h"
#include "tests/support/refusal.h"

namespace optbench::test {
namespace {

constexpr size_t kLineLength = 64;

optim::Optimizer adafactor_on(DeviceModel& model, const std::vector<float>& values,
                              const optim::Options& options = {}) {
  model.add(values, values);
  model.parameters().back().shape = {kLineLength, std::ssize(values) / int64_t{kLineLength}};
  return model.optimizer(defaults_of(Algorithm::adafactor), options);
}

// The first four squares sum to that of 1 + 2^-24, which is a tie. Each of the others is lost when
// it is added to them in double, but together they break the tie upward.
TEST(Adafactor, TakesASumAgainWhereItsOrderCouldMatter) {
  std::vector<float> line(kLineLength, 0x1p-28F);
  std::ranges::copy(std::array{1.0F, 0x1p-12F, 0x1p-12F, 0x1p-24F}, line.begin());
  std::vector<float> values(kLineLength * 2);
  for (size_t row = 0; row < kLineLength; ++row) values[2 * row + 1] = line[row];

  std::vector<float> weights = values;
  std::vector<float> rows(values.size());
  std::vector<float> columns(values.size());
  PerSlot<std::span<float>> moments;
  moments[Slot::row_var] = rows;
  moments[Slot::col_var] = columns;
  reference::apply({.values = defaults_of(Algorithm::adafactor), .shape = {kLineLength, 2}}, values,
                   weights, moments);
  EXPECT_EQ(columns[1], (1 + 0x1p-22F) / kLineLength);

  for (const Target& target : targets()) {
    if (!target.make()) continue;
    DeviceModel model(target.make());
    optim::Optimizer optimizer = adafactor_on(model, values);
    optimizer.step();
    EXPECT_EQ(state_of(optimizer, 0, Slot::col_var), columns) << target.name;
    EXPECT_EQ(state_of(optimizer, 0, Slot::param), weights) << target.name;
    EXPECT_TRUE(model.guards_intact()) << target.name;
  }
}

TEST(Adafactor, KeepsAValueForEachRowAndColumn) {
  DeviceModel model(backend::make_cpu_backend());
  const std::vector<float> values(kLineLength * 32, 1);
  optim::Optimizer optimizer = adafactor_on(model, values);
  EXPECT_EQ(optimizer.state_bytes(), (kLineLength + 32) * sizeof(float));
  EXPECT_THAT(refusal([&] { optimizer.write_state(0, Slot::row_var, values); }),
              testing::HasSubstr("no value for each weight"));
}

TEST(Adafactor, RefusesNarrowSecondMoments) {
  DeviceModel model(backend::make_cpu_backend());
  const std::vector<float> values(kLineLength, 1);
  EXPECT_THAT(
      refusal([&] { adafactor_on(model, values, {.formats = {.exp_avg_sq = DType::bf16}}); }),
      testing::HasSubstr("only in fp32"));
}

}  // namespace
}  // namespace optbench::test
