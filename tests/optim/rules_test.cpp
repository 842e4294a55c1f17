// Groups, schedules, the loss scaler and delayed FP8 scales, against values worked out on paper.
// The library and its reference twin must each give them.
#include <gmock/gmock.h>

#include "lib/backend/cpu_backend.h"
#include "lib/optim/grouping.h"
#include "lib/optim/scheduler.h"
#include "lib/reference/controller.h"
#include "lib/reference/fp8.h"
#include "lib/reference/grouping.h"
#include "tests/support/device_model.h"
#include "tests/support/refusal.h"

namespace optbench::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::vector<optim::Parameter> tensors() {
  return {{.name = "wte.weight", .shape = {9, 4}, .is_embedding_or_output = true},
          {"h.0.norm.weight", {4}},
          {"h.0.attn.weight", {4, 4}},
          {"h.0.attn.bias", {1, 4}},
          {"h.1.gain", {4}},
          {"temperature", {}}};
}

// One field of each tensor's group.
std::vector<double> each(const GroupingRules& rules, double (*field)(const ParamGroup&)) {
  const ParamGroup base{{.lr = 1}, 0.1};
  const optim::Grouping grouping = optim::group_parameters(tensors(), base, rules);
  std::vector<double> values;
  for (const optim::Parameter& tensor : grouping.parameters) {
    EXPECT_EQ(reference::settings_for(tensor.name, tensor.shape, tensor.is_embedding_or_output,
                                      base, rules),
              grouping.groups.at(tensor.group));
    values.push_back(field(grouping.groups.at(tensor.group)));
  }
  return values;
}

double decay(const ParamGroup& group) { return group.wd_mult; }
double lr(const ParamGroup& group) { return group.values.lr * group.lr_mult; }
double min_lr(const ParamGroup& group) { return group.min_lr; }

TEST(Groups, TheFourDecayPoliciesDiffer) {
  EXPECT_THAT(each({}, &decay), ElementsAre(1, 0, 1, 0, 0, 1));
  EXPECT_THAT(each({DecayPolicy::all}, &decay), ElementsAre(1, 1, 1, 1, 1, 1));
  EXPECT_THAT(each({DecayPolicy::matrices}, &decay), ElementsAre(1, 0, 1, 1, 0, 0));
  EXPECT_THAT(each({DecayPolicy::names}, &decay), ElementsAre(1, 0, 1, 0, 1, 1));
  const auto is_wide = [](const std::string&, const Shape& shape) {
    return element_count(shape) > 10;
  };
  EXPECT_THAT(each({.no_weight_decay_cond = is_wide}, &decay), ElementsAre(0, 1, 0, 1, 1, 1));
}

TEST(Groups, TheFirstOverrideWinsAndTheMultiplierAppliesOnTop) {
  GroupingRules rules{
      .scale_lr_cond = [](const std::string&, const Shape& shape) { return shape.size() == 1; },
      .lr_mult = 10,
      .decoupled_lr = 7};
  EXPECT_THAT(each(rules, &lr), ElementsAre(7, 10, 1, 1, 10, 1));
  EXPECT_THAT(each(rules, &min_lr), testing::Each(0.1));
  rules.decoupled_min_lr = 0.5;
  EXPECT_EQ(each(rules, &min_lr).front(), 0.5);
  rules.lr_overrides = {{NamePattern("bias", "endswith"), 2},
                        {NamePattern("attn"), 3},
                        {NamePattern("h\\.[1-9]", "regex"), 4},
                        {NamePattern("w", "startswith"), 5},
                        {NamePattern("norm", "regex"), 6}};
  EXPECT_THAT(each(rules, &lr), ElementsAre(5, 10, 3, 2, 40, 1));
  EXPECT_THAT(optim::group_parameters(tensors(), {}, rules).warnings,
              ElementsAre(HasSubstr("'regex:norm' matches no"), HasSubstr("decoupled")));
}

TEST(Groups, ABadPatternIsAnError) {
  EXPECT_THAT(refusal([] { NamePattern("x", "glob"); }),
              HasSubstr("contains, startswith, endswith, regex"));
  EXPECT_THAT(refusal([] { NamePattern("(", "regex"); }), HasSubstr("bad regex"));
  EXPECT_THAT(refusal([] { NamePattern::parse("endswith:"); }), HasSubstr("empty"));
}

TEST(Groups, LeaveOutFrozenTensorsAndSplitByDtypeAndMeshOnRequest) {
  std::vector<optim::Parameter> all = tensors();
  all[0].frozen = true;
  all[2].dtype = DType::bf16;
  all[4].mesh = "dp8";
  const auto groups = [&](bool split) {
    std::vector<size_t> indices;
    for (const optim::Parameter& tensor :
         optim::group_parameters(all, {}, {.split_by_dtype_and_mesh = split}).parameters)
      indices.push_back(tensor.group);
    return indices;
  };
  EXPECT_THAT(groups(false), ElementsAre(0, 1, 0, 0, 1));
  EXPECT_THAT(groups(true), ElementsAre(0, 1, 0, 2, 3));
  EXPECT_EQ(optim::group_parameters(all, {}).parameters.front().id, 1);
}

void expect_lrs(const Schedule& schedule, const std::map<int64_t, double>& expected) {
  validate(schedule);
  const ParamGroup group{{.lr = 10}, 2};
  for (const auto& [position, value] : expected) {
    EXPECT_NEAR(optim::scheduled_lr(schedule, group, position), value, 1e-4) << position;
    EXPECT_NEAR(reference::values_in_force(group, schedule, position).lr, value, 1e-4) << position;
  }
}

TEST(Schedules, FollowMegatronsFormulas) {
  expect_lrs({LrStyle::constant, 4, 2}, {{0, 2}, {1, 4}, {4, 10}, {999, 10}});
  expect_lrs({LrStyle::linear, 4, 0, 20}, {{0, 0}, {4, 10}, {8, 8}, {20, 2}, {21, 2}});
  expect_lrs({LrStyle::cosine, 4, 0, 16}, {{8, 8}, {10, 6}, {16, 2}});
  expect_lrs({LrStyle::inverse_square_root, 4, 0, 500}, {{16, 5}, {400, 2}});
  expect_lrs({LrStyle::inverse_square_root, 0, 0, 9}, {{0, 10}, {4, 5}, {10, 2}});
  expect_lrs({LrStyle::wsd, 0, 0, 20, 8, WsdStyle::linear}, {{12, 10}, {14, 8}, {20, 2}});
  expect_lrs({LrStyle::wsd, 0, 0, 20, 6, WsdStyle::cosine}, {{16, 8}});
  expect_lrs({LrStyle::wsd, 0, 0, 20, 8, WsdStyle::minus_sqrt}, {{14, 6}});
  expect_lrs({LrStyle::wsd, 0, 0, 20, 8, WsdStyle::exponential}, {{16, 5.3137}, {20, 2}});
}

TEST(Schedules, ACycleOwnsItsLastStep) {
  Schedule schedule{.style = LrStyle::lambda_linear,
                    .cycles = {{8, 2, 0.1, 1, 0.4}, {10, 4, 0, 2, 1}}};
  expect_lrs(schedule, {{0, 1}, {1, 5.5}, {2, 10}, {4, 8}, {8, 4}, {9, 5}, {18, 10}});
  schedule.style = LrStyle::lambda_cosine;
  expect_lrs(schedule, {{4, 8.5}, {15, 15}});
  EXPECT_THAT(refusal([&] { optim::scheduled_lr(schedule, {}, 19); }), HasSubstr("last cycle"));
}

TEST(Schedules, RampTheWeightDecay) {
  for (const auto& [style, third] :
       {std::pair{WeightDecayStyle::linear, 5.0}, {WeightDecayStyle::cosine, 4.0}}) {
    const Schedule schedule{.weight_decay = WeightDecayRamp{style, 1, 13, 9}};
    for (const auto& [position, value] : {std::pair{0, 1.0}, {3, third}, {9, 13.0}, {50, 13.0}}) {
      EXPECT_NEAR(optim::scheduled_weight_decay(schedule, {}, position), value, 1e-12);
      EXPECT_NEAR(
          reference::values_in_force({.values = {}, .wd_mult = 2}, schedule, position).weight_decay,
          2 * value, 1e-12);
    }
  }
}

TEST(Schedules, RefuseWhatMakesNoSense) {
  const auto message = [](const Schedule& schedule) {
    return refusal([&] { validate(schedule); });
  };
  EXPECT_THAT(message({LrStyle::cosine, 5, 0, 5}), HasSubstr("must end before"));
  EXPECT_THAT(message({LrStyle::wsd, 5, 0, 10, 6}), HasSubstr("from 1 to 5"));
  EXPECT_THAT(message({LrStyle::lambda_linear}), HasSubstr("at least one cycle"));
  EXPECT_THAT(message({.weight_decay = WeightDecayRamp{WeightDecayStyle::linear, 2, 1, 9}}),
              HasSubstr("must not exceed"));
}

TEST(LossScaler, OnlyGrowthRefillsTheHysteresis) {
  const LossScaling scaling{16, true, 3, 3, 2};
  optim::ScalerState state = optim::initial_scaler_state(scaling);
  reference::Controller twin(scaling, 0);
  std::vector<double> scales;
  for (const char step : std::string("x..x.x...xxxx")) {
    optim::update_scaler(scaling, step == 'x', state);
    twin.record(step == 'x', {});
    EXPECT_EQ(twin.loss_scale(), state.scale);
    scales.push_back(state.scale);
  }
  EXPECT_THAT(scales, ElementsAre(16, 16, 16, 8, 8, 4, 4, 4, 8, 8, 4, 3, 3));
}

// The scale that each cast of a one-element matrix uses.
std::vector<float> delayed_scales(const Fp8Recipe& recipe, const std::vector<float>& weights) {
  std::byte code{};
  float inverse = 1;
  optim::Optimizer optimizer(
      backend::make_cpu_backend(),
      {{.name = "w", .shape = {1, 1}, .dtype = DType::fp8, .data = &code, .fp8_scales = &inverse}},
      {{}}, {.fp8 = recipe});
  reference::Fp8Quantiser twin(recipe, reference::Operand::weight, {1, 1});
  std::vector<float> scales;
  for (float weight : weights) {
    optimizer.write_state(0, Slot::master, {&weight, 1});
    twin.cast({&weight, 1});
    EXPECT_THAT(state_of(optimizer, 0, Slot::param), ElementsAre(weight));
    scales.push_back(1 / inverse);
  }
  return scales;
}

TEST(DelayedScaling, UsesEarlierMaximaAndKeepsItsScaleThroughZeroOrInfinity) {
  const float infinity = std::numeric_limits<float>::infinity();
  EXPECT_THAT(delayed_scales({Fp8Scaling::delayed}, {56, 7, 0, infinity, 14, 1}),
              ElementsAre(1, 8, 64, 64, 64, 32));
  EXPECT_THAT(delayed_scales({Fp8Scaling::delayed, false, 1, 3, false}, {56, 7, 14, 7, 7, 7, 1}),
              ElementsAre(1, 4, 4, 4, 16, 16, 32));
}

}  // namespace
}  // namespace optbench::test
