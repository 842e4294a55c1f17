// What every back end must do, to the bit.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <bit>
#include "lib/optim/state_layout.h"
#include "lib/reference/rounding.h"
#include "tests/backend/targets.h"
#include "tests/support/device_model.h"
#include "tests/support/format_table.h"
#include "tests/support/properties.h"
#include "tests/support/run_case.h"
#include "tests/support/temp_folder.h"

namespace optbench::test {
namespace {

constexpr const char* kShortRun =
    "checks=reference,fp32,step,resume checkpoint=state_dict steps=3 lr=0.01 weight_decay=0.5 "
    "clip_grad=0.1 ";

std::vector<float> ramp(size_t length, float step) {
  std::vector<float> values(length);
  for (size_t i = 0; i < length; ++i) values[i] = (static_cast<float>(i % 251) - 100) * step;
  return values;
}

class Conformance : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    backend_ = GetParam().make();
    if (!backend_) GTEST_SKIP() << "this machine has no usable GPU";
  }

  std::string problems_of(const std::string& words) const {
    run::RunOptions options;
    options.make_backend = [&](const suite::CaseConfig&) { return backend_; };
    return test::Run(words, options).problems();
  }

  std::shared_ptr<backend::Backend> backend_;
};

TEST_P(Conformance, EveryUnscaledFormatEqualsTheReference) {
  EXPECT_EQ(
      problems_of(
          kShortRun +
          std::string(
              "model=2085 params_dtype=bf16,fp32,fp16 main_params_dtype=fp32,remainder,kahan,none "
              "main_grads_dtype=fp32,bf16,fp16 moment_dtype=fp32,bf16")),
      "");
}

TEST_P(Conformance, EveryScaledFormatEqualsTheReference) {
  EXPECT_EQ(
      problems_of(
          kShortRun +
          std::string("model=4133 grads=wide main_params_dtype=fp32,fp16 main_grads_dtype=bf16 "
                      "moment_dtype=fp16,fp8,8bit state_block=tensor,32,64,128,256")),
      "");
}

TEST_P(Conformance, RaggedAndUnalignedTensorsEqualTheReference) {
  EXPECT_EQ(
      problems_of(kShortRun +
                  std::string("steps=2 model=ragged view_offset=0,1 moment_dtype=fp32,fp8,8bit")),
      "");
}

TEST_P(Conformance, EdgeValuesEqualTheReference) {
  EXPECT_EQ(problems_of("edge-values model=1031 steps=4"), "");
}

// Rounding such a NaN as a number would carry into its sign, and leave a zero.
TEST_P(Conformance, ANanWithEveryBitSetStaysANanInBf16) {
  const auto nan = std::bit_cast<float>(0x7FFFFFFF);
  for (const MasterFormat master :
       {MasterFormat::fp32, MasterFormat::remainder, MasterFormat::kahan, MasterFormat::none}) {
    for (const DType grad : {DType::fp32, DType::bf16}) {
      // An fp32 gradient brings it; or else the master does, through a coupled decay.
      std::vector<float> values(100, 1);
      DeviceModel model(backend_);
      model.add(values, values, DType::bf16, grad);
      optim::Optimizer optimizer =
          model.optimizer({.decoupled_weight_decay = grad == DType::fp32},
                          {{master, DType::bf16, DType::bf16}, {.skip_non_finite = false}});
      values[1] = values[70] = values[99] = nan;
      if (grad == DType::fp32) model.set_gradient(0, values);
      if (grad != DType::fp32)
        optimizer.write_state(0, master == MasterFormat::none ? Slot::param : Slot::master, values);
      optimizer.step();
      for (const Slot slot : {Slot::param, Slot::exp_avg, Slot::exp_avg_sq}) {
        const std::vector<float> state = state_of(optimizer, 0, slot);
        for (size_t i = 0; i < state.size(); ++i)
          ASSERT_EQ(std::isnan(state[i]), std::isnan(values[i])) << name_of(slot) << i;
      }
    }
  }
}

TEST_P(Conformance, RanksEqualOneRank) {
  const TempFolder folder;
  const std::string config =
      folder.write("config.json", R"({"model_type": "gpt2", "vocab_size": 6, "n_embd": 6,
      "n_layer": 1, "n_inner": 70, "n_positions": 2})");
  run::RunOptions options;
  options.make_backend = [&](const suite::CaseConfig&) { return GetParam().make(); };
  const std::string words =
      "checks=reference,topology,replicas steps=2 clip_grad=0.1 tp=2 dp=2 "
      "use_distributed_optimizer=true sequence_parallel=true model=" +
      config;
  // Runs of 3 and of 35 elements, so that vectors both straddle them and fit within them.
  EXPECT_EQ(
      test::Run(words + " main_grads_dtype=bf16,fp16 moment_dtype=fp8 rounding=stochastic", options)
          .problems(),
      "");
  EXPECT_EQ(test::Run(words + " main_params_dtype=fp16 state_block=32 fp8_param_gather=true "
                              "fp8_recipe=delayed,mxfp8",
                      options)
                .problems(),
            "");
  // Rows of a multiple of four elements, which CUDA casts in groups.
  EXPECT_EQ(
      test::Run(words + " tp=1 sequence_parallel=false model=9x132 main_params_dtype=fp32,fp16 "
                        "fp8_param_gather=true fp8_recipe=tensorwise,mxfp8",
                options)
          .problems(),
      "");
}

TEST_P(Conformance, EveryFp8CastEqualsTheReference) {
  const std::string recipes =
      kShortRun +
      std::string("fp8_param_gather=true fp8_recipe=delayed,tensorwise,blockwise,mxfp8 ");
  EXPECT_EQ(
      problems_of(recipes + "model=130x144+3x33+0x4 steps=4 grads=nonfinite missing_grads=weight1 "
                            "fp8_amax_history_len=3 fp8_amax_compute_algo=max"),
      "");
  EXPECT_EQ(problems_of(recipes + "model=9x131 weights=edge,model view_offset=1 "
                                  "fp8_weight_block=1x128 main_params_dtype=fp16 state_block=32"),
            "");
}

// On CUDA each of these has a hot kernel, or finds the maximum for its FP8 cast in another way.
TEST_P(Conformance, TheUsualNarrowFormatsEqualTheReference) {
  const std::string words =
      kShortRun + std::string("checks=reference steps=2 model=9x132+3x3 main_grads_dtype=bf16 ");
  for (const char* formats :
       // NOLINTNEXTLINE(bugprone-suspicious-missing-comma): one case takes two lines
       {"fp8_param_gather=true fp8_recipe=tensorwise main_grads_dtype=fp32,bf16 "
        "moment_dtype=fp32,bf16",
        "fp8_param_gather=true fp8_recipe=tensorwise optimizer=muon muon_num_ns_steps=1",
        "fp8_param_gather=true fp8_recipe=tensorwise main_params_dtype=fp16 fp32_state=weight1",
        "moment_dtype=fp16,fp8 main_grads_dtype=fp32,bf16 decoupled_weight_decay=true,false",
        "moment_dtype=fp8,8bit state_block=64 main_grads_dtype=fp32 params_dtype=fp32,bf16",
        "moment_dtype=8bit main_params_dtype=kahan",
        "moment_dtype=fp8,bf16 state_block=32 rounding=stochastic"})
    EXPECT_EQ(problems_of(words + formats), "");
}

TEST_P(Conformance, AnyCaseEqualsTheReference) {
  check_property(80, [&] {
    const std::vector<std::string> moments{"fp32", "bf16", "fp16", "fp8", "8bit"};
    std::string words =
        kShortRun + pick({"params_dtype=fp32", "main_params_dtype=remainder",
                          "main_params_dtype=none", "main_params_dtype=kahan",
                          "main_params_dtype=fp16", "params_dtype=fp16 main_params_dtype=fp16",
                          "params_dtype=fp16 main_params_dtype=none", "params_dtype=bf16"});
    words += fmt::format(" model={}", pick_int(50, 40'000));
    for (int count = pick_int(0, 3); count > 0; --count)
      words += fmt::format("+{}", pick_int(0, 600));
    words += " main_grads_dtype=" + pick({"fp32", "bf16", "fp16"});
    words += " exp_avg_dtype=" + pick(moments);
    words += " exp_avg_sq_dtype=" + pick(moments);
    words += " state_block=" + pick({"tensor", "32", "64", "128", "256"});
    if (words.find("8bit") == std::string::npos || words.find("dtype=none") != std::string::npos)
      words += " rounding=" + pick({"nearest", "stochastic"});
    words += " grads=" + pick({"gaussian", "uniform", "wide", "sparse", "ties", "nonfinite"});
    words += " decoupled_weight_decay=" + pick({"true", "false"});
    words += " adam_beta1=" + pick({"0", "0.3", "0.9"});
    words += " adam_beta2=" + pick({"0", "0.25", "0.999"});
    words += " " + pick({"optimizer=adam", "amsgrad=true", "bias_correction=false maximize=true",
                         "optimizer=sgd sgd_dampening=0.5", "optimizer=sgd sgd_momentum=0",
                         "sgd_params=weight1 sgd_nesterov=true"});
    words += " missing_grads=" + pick({"none", "weight"});
    words += " zero_grad=" + pick({"set_to_none", "zeros"});
    words += " clip_grad=" + pick({"0", "0.1"});
    words += fmt::format(" view_offset={}", pick_int(0, 8));
    words += fmt::format(" seed={}", pick_int(0, 1000));
    RC_ASSERT(problems_of(words) == "");
  });
}

// With beta1 0 the first moment is the gradient, and a largest value of R makes its scale 1.
TEST_P(Conformance, TheUpdateKernelRoundsEveryBoundary) {
  for (const DType dtype : {DType::bf16, DType::fp16, DType::fp8}) {
    const FormatTable table(dtype);
    std::vector<float> points = table.boundaries();
    if (dtype != DType::bf16) {
      const float range = traits(dtype).scaled_max;
      std::erase_if(points,
                    [&](float point) { return std::isfinite(point) && std::fabs(point) > range; });
      points.push_back(range);
    }
    DeviceModel model(backend_);
    model.add(std::vector<float>(points.size()), points);
    optim::Optimizer optimizer = model.optimizer(
        {.beta1 = 0}, {.formats = {.exp_avg = dtype}, .step = {.skip_non_finite = false}});
    optimizer.step();
    for (float& point : points) point = table.nearest(0.0F + point);
    EXPECT_EQ(first_difference(state_of(optimizer, 0, Slot::exp_avg), points), -1)
        << traits(dtype).name;
  }
}

// The norm is a hair above the midpoint of 1 and its neighbour. The hair is spread over so many
// elements that a sum in double drops it, and lands on the tie, which rounds down.
TEST_P(Conformance, TheNormIsExactWhereASumInDoubleIsNot) {
  std::vector<float> grad(70'000, 0x1p-33F);
  std::fill_n(grad.begin(), 64, 0.0F);
  grad[0] = 1;
  grad[1] = grad[2] = 0x1p-12F;
  grad[3] = 0x1p-24F;
  DeviceModel model(backend_);
  model.add(std::vector<float>(grad.size()), grad);
  optim::StateLayout layout = optim::lay_out_state(*backend_, model.parameters(), {{}}, {}, {});
  const std::unique_ptr<backend::StepPlan> plan = backend_->plan({layout.tensors[0].work}, {});
  const auto outcome = [&] {
    plan->launch(std::vector<kernels::TensorInput>{{model.parameters()[0].grad}},
                 std::vector<kernels::Coefficients>(1), {});
    return plan->wait();
  };
  EXPECT_EQ(outcome().grad_norm, 1 + 0x1p-23F);
  EXPECT_TRUE(outcome().summed_exactly);

  std::fill(grad.begin() + 4, grad.end(), 0.0F);
  model.set_gradient(0, grad);
  EXPECT_EQ(outcome().grad_norm, 1);
  EXPECT_TRUE(outcome().summed_exactly);

  grad[3] = 0.5F;
  model.set_gradient(0, grad);
  EXPECT_FALSE(outcome().summed_exactly);
}

// The same tie, broken by one of more chunks than a GPU has blocks for.
TEST_P(Conformance, TheExactNormCoversEveryChunk) {
  DeviceModel model(backend_);
  model.add({0, 0, 0, 0}, {1, 0x1p-12F, 0x1p-12F, 0x1p-24F});
  for (int tensor = 0; tensor < 2060; ++tensor) model.add({0}, {tensor == 2059 ? 0x1p-25F : 0});
  optim::Optimizer optimizer = model.optimizer();
  optimizer.step();
  EXPECT_EQ(optimizer.last_step().grad_norm, 1 + 0x1p-23F);
  EXPECT_EQ(optimizer.last_step().num_zeros, 2059);
}

TEST_P(Conformance, ASkippedStepChangesNothingAndIsNotCounted) {
  DeviceModel model(backend_);
  std::vector<float> grad = ramp(1000, 0x1p-8F);
  model.add(ramp(1000, 0x1p-7F), grad, DType::bf16);
  optim::Optimizer optimizer =
      model.optimizer({}, {.formats = {MasterFormat::fp16, DType::fp8, DType::fp16}});
  optimizer.step();
  PerSlot<std::vector<float>> before;
  for (const Slot slot : kAdamSlots) before[slot] = state_of(optimizer, 0, slot);
  grad.back() = std::numeric_limits<float>::infinity();
  model.set_gradient(0, grad);
  optimizer.step();
  EXPECT_FALSE(optimizer.last_step().success);
  EXPECT_EQ(optimizer.applied_steps(), 1);
  for (const Slot slot : kAdamSlots) EXPECT_EQ(state_of(optimizer, 0, slot), before[slot]);
}

TEST_P(Conformance, MixedTensorsStepAsEachWouldAloneAndTouchNothingElse) {
  const std::vector<std::pair<DType, DType>> kinds{{DType::bf16, DType::fp32},
                                                   {DType::fp32, DType::fp32},
                                                   {DType::fp16, DType::bf16},
                                                   {DType::bf16, DType::bf16}};
  const auto add = [&](DeviceModel& model, size_t kind) {
    const size_t length = 8190 + kind;
    model.add(ramp(length, 0x1p-7F), ramp(length, 0x1p-9F), kinds[kind].first, kinds[kind].second,
              static_cast<int>(kind));
  };
  const optim::Options scaled{.step = {.loss_scaling = {4}}};
  DeviceModel together(backend_);
  for (size_t kind = 0; kind < kinds.size(); ++kind) add(together, kind);
  optim::Optimizer all = together.optimizer({}, scaled);
  all.step();
  for (size_t kind = 0; kind < kinds.size(); ++kind) {
    DeviceModel alone(backend_);
    add(alone, kind);
    optim::Optimizer one = alone.optimizer({}, scaled);
    one.step();
    EXPECT_NE(state_of(all, kind, Slot::param), ramp(8190 + kind, 0x1p-7F));
    for (const Slot slot : {Slot::param, Slot::exp_avg, Slot::exp_avg_sq}) {
      EXPECT_EQ(state_of(all, kind, slot), state_of(one, 0, slot));
    }
  }
  EXPECT_EQ(all.last_step().grad_scale, 0.25F);
  EXPECT_TRUE(together.guards_intact());
}

TEST_P(Conformance, AnyStateIsWrittenAndReadUnscaled) {
  for (const int block : {kPerTensor, 64}) {
    const StateFormats formats{MasterFormat::fp16, DType::fp8, DType::bf16, block};
    const Storage storage = storage_of({DType::bf16, DType::fp32, formats});
    std::vector<float> values = ramp(70'001, 1e-7F);
    values.back() = 1e-4F;  // the largest, and in another piece than the first
    DeviceModel model(backend_);
    model.add(std::vector<float>(values.size()), values, DType::bf16);
    optim::Optimizer optimizer = model.optimizer({}, {.formats = formats});
    for (const Slot slot : kAdamSlots) {
      optimizer.write_state(0, slot, values);
      std::vector<float> expected = values;
      reference::store(storage.format(slot), {0, {}, 0, 0}, 0, values.back(), expected);
      EXPECT_EQ(first_difference(state_of(optimizer, 0, slot), expected), -1) << name_of(slot);
      std::vector<float> middle(100);
      optimizer.read_state(0, slot, 1037, middle);
      EXPECT_TRUE(std::equal(middle.begin(), middle.end(), expected.begin() + 1037));
    }
  }
}

TEST_P(Conformance, AnOptimizerWithNoElementsSteps) {
  DeviceModel model(backend_);
  model.add({}, {});
  optim::Optimizer optimizer =
      model.optimizer({}, {.formats = {.exp_avg = DType::fp8}, .step = {.max_grad_norm = 1}});
  optimizer.step();
  EXPECT_EQ(optimizer.last_step().grad_norm, 0);
  EXPECT_EQ(optimizer.applied_steps(), 1);
}

INSTANTIATE_TEST_SUITE_P(Backends, Conformance, testing::ValuesIn(targets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace optbench::test
