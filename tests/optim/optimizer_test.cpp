#include "lib/optim/optimizer.h"

#include <gmock/gmock.h>

#include <cfenv>
#include <cmath>

#include "lib/backend/cpu_backend.h"
#include "tests/support/device_model.h"
#include "tests/support/refusal.h"
#include "tests/support/run_case.h"

namespace optbench::test {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;

class Optimizer : public testing::Test {
 protected:
  DeviceModel model_{backend::make_cpu_backend({.threads = 1, .isa = {}})};
};

TEST_F(Optimizer, FirstStepMovesEachWeightByTheLearningRateAndItsDecay) {
  model_.add({1, -2}, {3, -4});
  optim::Optimizer optimizer = model_.optimizer(
      {.lr = 0.1, .weight_decay = 0.5}, {.step = {.max_grad_norm = 1, .loss_scaling = {2}}});
  optimizer.step();
  EXPECT_THAT(state_of(optimizer, 0, Slot::param),
              ElementsAre(FloatNear(0.85F, 1e-6F), FloatNear(-1.8F, 1e-6F)));
  EXPECT_THAT(state_of(optimizer, 0, Slot::exp_avg),
              ElementsAre(FloatNear(0.06F, 1e-7F), FloatNear(-0.08F, 1e-7F)));
  EXPECT_EQ(optimizer.last_step().grad_norm, 2.5F);
  EXPECT_NEAR(optimizer.last_step().grad_scale, 0.2, 1e-6);
}

TEST_F(Optimizer, AChangedGroupAppliesToTheNextStep) {
  model_.add({1}, {1});
  optim::Optimizer optimizer = model_.optimizer();
  optimizer.param_groups()[0]->values.lr = 0;
  optimizer.step();
  EXPECT_THAT(state_of(optimizer, 0, Slot::param), ElementsAre(1));
  optimizer.param_groups()[0]->values.beta1 = 1;
  EXPECT_THAT(refusal([&] { optimizer.step(); }), HasSubstr("beta1"));
  EXPECT_EQ(optimizer.applied_steps(), 1);
}

TEST_F(Optimizer, TheStepRunsItsClosureFirstAndReportsAll) {
  model_.add({1, 1, 1}, {0, 0, 0});
  optim::Optimizer optimizer = model_.optimizer({}, {.step = {.loss_scaling = {8}}});
  const optim::StepResult result = optimizer.step([&](double scale) {
    model_.set_gradient(0, {3 * static_cast<float>(scale), -0.0F, 0});
    return 2.5;
  });
  EXPECT_EQ(std::tuple(result.loss, result.success, result.grad_norm, result.num_zeros),
            std::tuple(2.5, true, 3, 2));
  EXPECT_FALSE(optimizer.step().loss.has_value());
  EXPECT_THROW(optimizer.step([](double) -> double { throw std::range_error("backward"); }),
               std::range_error);
  EXPECT_EQ(optimizer.applied_steps(), 2);
}

TEST_F(Optimizer, ZeroGradDetachesOrClears) {
  model_.add({1}, {1});
  optim::Optimizer optimizer =
      model_.optimizer({.lr = 1, .weight_decay = 0, .algorithm = Algorithm::sgd, .momentum = 0.5});
  optimizer.step();
  optimizer.zero_grad();
  optimizer.step();
  EXPECT_THAT(state_of(optimizer, 0, Slot::param), ElementsAre(0));
  EXPECT_EQ(optimizer.steps_of(0), 1);
  optimizer.set_gradient(0, model_.parameters()[0].grad);
  optimizer.zero_grad(false);
  optimizer.step();
  EXPECT_THAT(state_of(optimizer, 0, Slot::param), ElementsAre(-0.5F));
  EXPECT_TRUE(model_.guards_intact());
}

TEST_F(Optimizer, AUsersScheduleAdvancesOnAppliedStepsOnly) {
  model_.add({0}, {0});
  const auto doubling = [](int64_t position, const ParamGroup& group) {
    return std::ldexp(group.values.lr, static_cast<int>(position));
  };
  optim::Optimizer optimizer =
      model_.optimizer({.lr = 1, .weight_decay = 0, .algorithm = Algorithm::sgd, .momentum = 0},
                       {.step = {.lr_function = doubling}});
  for (const float grad : {1.0F, std::nanf(""), 1.0F, 1.0F}) {
    model_.set_gradient(0, {grad});
    optimizer.step();
  }
  EXPECT_THAT(state_of(optimizer, 0, Slot::param), ElementsAre(-7));
}

TEST_F(Optimizer, WithNoNormPassItReportsNoNorm) {
  model_.add({1}, {std::nanf("")});
  optim::Optimizer optimizer = model_.optimizer({}, {.step = {.skip_non_finite = false}});
  optimizer.step();
  EXPECT_TRUE(optimizer.last_step().success);
  EXPECT_FALSE(optimizer.last_step().grad_norm.has_value());
}

TEST_F(Optimizer, TheParameterAndItsMasterChangeTogether) {
  for (const MasterFormat master : {MasterFormat::fp32, MasterFormat::remainder}) {
    DeviceModel model(backend::make_cpu_backend());
    model.add({1}, {0}, DType::bf16);
    optim::Optimizer optimizer = model.optimizer({}, {.formats = {.master = master}});
    const float tie = 1 + 0x1p-8F;
    optimizer.write_state(0, Slot::master, std::vector{tie});
    EXPECT_THAT(state_of(optimizer, 0, Slot::master), ElementsAre(tie));
    EXPECT_THAT(state_of(optimizer, 0, Slot::param),
                ElementsAre(master == MasterFormat::fp32 ? 1 : 1 + 0x1p-7F));
    optimizer.write_state(0, Slot::param, std::vector{3.001F});
    EXPECT_THAT(state_of(optimizer, 0, Slot::master), ElementsAre(3));
  }
}

TEST_F(Optimizer, AllocatesOnlyTheStateOfItsFormats) {
  model_.add(std::vector<float>(4096), std::vector<float>(4096), DType::bf16);
  const auto bytes = [&](const StateFormats& formats) {
    return model_.optimizer({}, {.formats = formats}).state_bytes();
  };
  EXPECT_EQ(bytes({}), 4096 * 12);
  EXPECT_EQ(bytes({MasterFormat::remainder, DType::bf16, DType::bf16}), 4096 * 6);
  EXPECT_EQ(bytes({MasterFormat::none, DType::fp8, DType::fp8, 128}), 2 * (4096 + 32 * 4));
  EXPECT_EQ(bytes({MasterFormat::kahan, DType::codebook, DType::codebook}),
            4096 * 2 + 2 * (4096 + 16 * 4));
}

// Only a model that no cache holds has its parameters written around the caches.
TEST(LargeModel, EqualsTheReferenceOnEveryInstructionSet) {
  for (const std::string& isa : backend::cpu_isas()) {
    EXPECT_EQ(test::Run("model=4200007+3x11 steps=1 checks=reference main_grads_dtype=bf16 "
                        "grads=noise moment_dtype=bf16,fp16 state_block=128 backend=cpu isa=" +
                        isa)
                  .problems(),
              "")
        << isa;
  }
}

TEST_F(Optimizer, IgnoresAndRestoresTheCallersRoundingMode) {
  const auto after_step = [] {
    DeviceModel model(backend::make_cpu_backend());
    model.add(std::vector<float>(40, 0.3F), std::vector<float>(40, 0.7F));
    optim::Optimizer optimizer = model.optimizer();
    optimizer.step();
    return std::pair(state_of(optimizer, 0, Slot::exp_avg_sq), state_of(optimizer, 0, Slot::param));
  };
  const auto expected = after_step();
  for (const int mode : {FE_UPWARD, FE_DOWNWARD}) {
    std::fesetround(mode);
    const auto actual = after_step();
    const int kept = std::fegetround();
    std::fesetround(FE_TONEAREST);
    EXPECT_EQ(actual, expected);
    EXPECT_EQ(kept, mode);
  }
}

TEST_F(Optimizer, RefusesBadArgumentsByName) {
  model_.add({1, 2}, {1, 2}, DType::fp16);
  const auto built_with = [&](const Hyperparameters& group, const optim::Options& options) {
    return refusal([&] { model_.optimizer(group, options); });
  };
  EXPECT_THAT(built_with({.lr = -1}, {}), HasSubstr("lr must be"));
  EXPECT_THAT(built_with({.eps = std::nan("")}, {}), HasSubstr("eps must be"));
  EXPECT_THAT(built_with({}, {.step = {.max_grad_norm = -1}}), HasSubstr("max_grad_norm"));
  EXPECT_THAT(built_with({}, {.formats = {.block = 48}}), HasSubstr("not 48"));
  EXPECT_THAT(built_with({}, {.formats = {.master = MasterFormat::remainder}}),
              HasSubstr("'p0': a remainder master needs bf16"));

  optim::Optimizer optimizer = model_.optimizer({}, {.formats = {.master = MasterFormat::none}});
  std::vector<float> three(3);
  EXPECT_THAT(built_with({}, {.step = {.loss_scaling = {0}}}), HasSubstr("loss scale"));
  EXPECT_THAT(built_with({.algorithm = Algorithm::sgd, .dampening = 0.5, .nesterov = true}, {}),
              HasSubstr("nesterov takes no dampening"));
  optimizer.param_groups()[0]->values.amsgrad = true;
  EXPECT_THAT(refusal([&] { optimizer.step(); }), HasSubstr("cannot change"));
  EXPECT_THAT(refusal([&] { optimizer.read_state(0, Slot::param, 0, three); }),
              HasSubstr("which has 2"));
  EXPECT_THAT(refusal([&] { optimizer.write_state(0, Slot::param, three); }),
              HasSubstr("which has 2"));
  EXPECT_THAT(refusal([&] { optimizer.read_state(0, Slot::master, 0, {}); }),
              HasSubstr("has no master"));
  EXPECT_THAT(refusal([&] { optimizer.read_state(1, Slot::param, 0, {}); }),
              HasSubstr("no parameter 1"));
}

TEST_F(Optimizer, RefusesViewsThatWouldCorruptMemory) {
  model_.add({1, 2}, {1, 2});
  model_.add({1, 2}, {1, 2});
  optim::Parameter& second = model_.parameters()[1];
  const auto built = [&] { return refusal([&] { model_.optimizer(); }); };
  second.group = 1;
  EXPECT_THAT(built(), HasSubstr("'p1': it is in group 1"));
  second.group = 0;
  second.data = static_cast<float*>(model_.parameters()[0].data) + 1;
  EXPECT_THAT(built(), HasSubstr("share memory"));
  second.data = static_cast<char*>(second.data) + 1;
  EXPECT_THAT(built(), HasSubstr("not aligned"));
  second.data = nullptr;
  EXPECT_THAT(built(), HasSubstr("has no data"));
}

}  // namespace
}  // namespace optbench::test
