// Chains, reloading and checkpoints.
#include <gmock/gmock.h>

#include "lib/backend/cpu_backend.h"
#include "lib/core/io/safetensors.h"
#include "tests/support/device_model.h"
#include "tests/support/refusal.h"
#include "tests/support/temp_folder.h"

namespace optbench::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

std::string contents(const std::filesystem::path& path) { return read_text(path, 1 << 20); }

class Chain : public testing::Test {
 protected:
  Chain() {
    model_.add({1}, {3});
    model_.add({1}, {4});
  }

  optim::Optimizer member(size_t index, const Hyperparameters& values) {
    return {cpu_, {model_.parameters()[index]}, {{values}}};
  }

  std::shared_ptr<backend::Backend> cpu_ = backend::make_cpu_backend();
  DeviceModel model_{cpu_};
};

TEST_F(Chain, GroupsAndStateAreTheMembersOwn) {
  optim::Optimizer adam = member(0, {.lr = 0.01});
  optim::Optimizer sgd = member(1, {.lr = 0.1, .weight_decay = 0, .algorithm = Algorithm::sgd});
  optim::Optimizer chain = optim::Optimizer::chain({&adam, &sgd}, {});
  chain.param_groups()[0]->values.lr = 0.02;
  EXPECT_EQ(adam.param_groups()[0]->values.lr, 0.02);
  EXPECT_EQ(chain.param_groups()[chain.group_of(1)], sgd.param_groups()[0]);

  sgd.queue_step();
  EXPECT_EQ(chain.steps_of(1), 1);
  EXPECT_THAT(state_of(chain, chain.index_of("p1"), Slot::momentum_buffer), ElementsAre(4));
  chain.write_state(0, Slot::exp_avg, std::vector{7.0F});
  EXPECT_THAT(state_of(adam, 0, Slot::exp_avg), ElementsAre(7));
  EXPECT_FALSE(chain.has_state(1, Slot::exp_avg));
  optim::Optimizer::chain({&adam, &sgd}, {}).queue_step();
  EXPECT_EQ(sgd.steps_of(0), 2);
}

TEST_F(Chain, OneNormClipsAllAndItOutlivesItsMembers) {
  const Hyperparameters plain{
      .lr = 1, .weight_decay = 0, .algorithm = Algorithm::sgd, .momentum = 0};
  optim::Optimizer chain = [&] {
    const optim::Optimizer first = member(0, plain);
    const optim::Optimizer second = member(1, plain);
    return optim::Optimizer::chain({&first, &second}, {.max_grad_norm = 1});
  }();
  EXPECT_EQ(chain.step().grad_norm, 5);
  EXPECT_NEAR(state_of(chain, 0, Slot::param)[0], 0.4, 1e-6);
  EXPECT_NEAR(state_of(chain, 1, Slot::param)[0], 0.2, 1e-6);
}

TEST_F(Chain, RefusesMembersThatCannotStepTogether) {
  const optim::Optimizer first = member(0, {});
  const optim::Optimizer elsewhere(backend::make_cpu_backend(), {model_.parameters()[1]}, {{}});
  EXPECT_THAT(refusal([&] {
                optim::Optimizer::chain({&first, &first}, {});
              }),
              HasSubstr("two parameters are named"));
  EXPECT_THAT(refusal([&] {
                optim::Optimizer::chain({&first, &elsewhere}, {});
              }),
              HasSubstr("one back end"));
  EXPECT_THAT(refusal([] { optim::Optimizer::chain({}, {}); }), HasSubstr("at least one"));
}

TEST_F(Chain, OnlyTheOneThatHoldsTheScheduleMayBeSaved) {
  const optim::Optimizer first = member(0, {});
  const optim::Optimizer second = member(1, {});
  optim::Optimizer chain =
      optim::Optimizer::chain({&first, &second}, {.schedule = {.warmup_steps = 5}});
  EXPECT_EQ(chain.step().parameters_with_gradients, 2);
  EXPECT_EQ(chain.state_dict().progress.applied_steps, 1);
  EXPECT_THAT(refusal([&] { first.state_dict(); }), HasSubstr("save that one"));
}

TEST_F(Chain, MembersRoundByDifferentDraws) {
  std::vector<optim::Optimizer> members;
  for (size_t index = 2; index < 4; ++index) {
    model_.add(std::vector<float>(256, 1), std::vector<float>(256, 1), DType::bf16);
    members.push_back(
        {cpu_,
         {model_.parameters()[index]},
         {{}},
         {.formats = {.master = MasterFormat::none, .rounding = Rounding::stochastic}}});
  }
  optim::Optimizer chain = optim::Optimizer::chain({&members.front(), &members.back()}, {});
  chain.step();
  EXPECT_NE(state_of(chain, 0, Slot::param), state_of(chain, 1, Slot::param));
}

TEST(Reload, ADelayedScaleFollowsTheNewWeights) {
  uint8_t code = 0x7E;
  float inverse_scale = 0x1p-20F;
  float grad = 0;
  optim::Optimizer optimizer(
      backend::make_cpu_backend(),
      {{"w", {1, 1}, DType::fp8, &code, DType::fp32, &grad, 0, &inverse_scale}}, {{{.lr = 0}}},
      {.fp8 = {Fp8Scaling::delayed}});
  optimizer.step();
  EXPECT_THAT(state_of(optimizer, 0, Slot::param), ElementsAre(448 * 0x1p-20F));
  optimizer.reload_model_params({{"w", {{1, 1}, {7}}}});
  optimizer.step();
  EXPECT_THAT(state_of(optimizer, 0, Slot::param), ElementsAre(7));
  optimizer.write_state(0, Slot::param, std::vector{28.0F});
  optimizer.step();
  EXPECT_THAT(state_of(optimizer, 0, Slot::param), ElementsAre(28));
}

TEST(Reload, TakesTheModelOrAStateDictForEveryMaster) {
  const Hyperparameters one_down{.lr = 1, .weight_decay = 0, .algorithm = Algorithm::sgd};
  for (const MasterFormat master : {MasterFormat::fp32, MasterFormat::fp16, MasterFormat::remainder,
                                    MasterFormat::kahan, MasterFormat::none}) {
    const std::shared_ptr<backend::Backend> cpu = backend::make_cpu_backend();
    DeviceModel model(cpu);
    model.add({1, 1}, {1, 1}, DType::bf16);
    optim::Optimizer optimizer = model.optimizer(one_down, {.formats = {master}});
    const Slot weight = master == MasterFormat::none ? Slot::param : Slot::master;
    const auto near = [](float value) { return Each(testing::FloatNear(value, 1e-6F)); };
    optimizer.write_state(0, Slot::momentum_buffer, std::vector{9.0F, 9.0F});

    pack_exact(DType::bf16, std::vector{2.0F, 2.0F},
               static_cast<std::byte*>(model.parameters()[0].data));
    optimizer.reload_model_params();
    EXPECT_THAT(state_of(optimizer, 0, weight), near(2));

    const float given = master == MasterFormat::none ? 5 : 5 + 0x1p-10F;
    optimizer.reload_model_params({{"module.net.p0", {{2}, {given, given}}}, {"unused", {}}});
    EXPECT_THAT(state_of(optimizer, 0, Slot::momentum_buffer), Each(9));
    if (weight == Slot::master) {
      EXPECT_THAT(state_of(optimizer, 0, weight), near(given));
    }
    // Neither a skipped step nor a checkpoint disturbs the model, or loses the new weights.
    model.set_gradient(0, {1, std::nanf("")});
    EXPECT_FALSE(optimizer.step().success);
    optim::Optimizer resumed = model.optimizer(one_down, {.formats = {master}});
    resumed.load_state_dict(optimizer.state_dict());
    EXPECT_THAT(state_of(resumed, 0, Slot::param), Each(2));
    model.set_gradient(0, {1, 1});
    resumed.step();
    EXPECT_THAT(state_of(resumed, 0, weight), near(given - 1));
    EXPECT_THAT(state_of(resumed, 0, Slot::param), Each(4));
  }
}

TEST(Reload, DequantisesAnFp8Model) {
  std::vector<uint8_t> codes{0x38, 0x40};  // 1 and 2
  float inverse_scale = 0.25F;
  optim::Optimizer optimizer(backend::make_cpu_backend(),
                             {{.name = "w",
                               .shape = {1, 2},
                               .dtype = DType::fp8,
                               .data = codes.data(),
                               .fp8_scales = &inverse_scale}},
                             {{}}, {.fp8 = {Fp8Scaling::tensorwise}});
  EXPECT_THAT(state_of(optimizer, 0, Slot::master), ElementsAre(0.25F, 0.5F));
  optimizer.reload_model_params({{"w", {{1, 2}, {7, 8}}}});
  EXPECT_THAT(codes, ElementsAre(0x38, 0x40));
  inverse_scale = 2;
  optimizer.reload_model_params();
  EXPECT_THAT(state_of(optimizer, 0, Slot::master), ElementsAre(2, 4));
}

TEST(Reload, ChangesNothingUnlessEveryParameterHasItsWeights) {
  DeviceModel model(backend::make_cpu_backend());
  model.add({1}, {0}, DType::bf16);
  model.add({1}, {0}, DType::bf16);
  optim::Optimizer optimizer = model.optimizer();
  const optim::ModelWeights three{{1}, {3}};
  const auto message = [&](const optim::ModelStateDict& weights) {
    return refusal([&] { optimizer.reload_model_params(weights); });
  };
  EXPECT_THAT(message({{"p0", three}, {"xp1", three}}), HasSubstr("no weights for parameter 'p1'"));
  EXPECT_THAT(message({{"p0", three}, {"a.p1", three}, {"b.p1", three}}),
              HasSubstr("matches both"));
  EXPECT_THAT(message({{"p0", three}, {"p1", {{1, 1}, {3}}}}), HasSubstr("shape 1x1"));
  EXPECT_THAT(state_of(optimizer, 0, Slot::master), ElementsAre(1));
}

class Checkpoint : public testing::Test {
 protected:
  Checkpoint() {
    model_.add({1, -2, 3}, {0.5F, 0.25F, -1}, DType::bf16);
    model_.add({4}, {2}, DType::bf16);
  }

  static optim::Options options() {
    return {.formats = {MasterFormat::fp16, DType::fp8, DType::bf16, 32, Rounding::stochastic},
            .step = {.loss_scaling = {4, true, 1, 2}, .schedule = {LrStyle::linear, 0, 0, 10}},
            .seed = 7};
  }

  optim::Optimizer after(int steps) {
    optim::Optimizer optimizer = model_.optimizer({.lr = 0.1}, options());
    for (int step = 0; step < steps; ++step) optimizer.step();
    return optimizer;
  }

  std::string saved(const optim::Optimizer& optimizer) const {
    optimizer.save_parameter_state(path_);
    return contents(path_);
  }

  // As another program might: the same arrays in another order, under edited metadata.
  void rewrite(const std::function<void(Metadata&)>& edit) const {
    const SafetensorsReader file(path_);
    Metadata metadata = file.metadata();
    edit(metadata);
    std::vector<SafetensorsWriter::Entry> entries;
    for (const auto& [name, tensor] : file.tensors())
      entries.insert(entries.begin(), {name, tensor.dtype, tensor.shape});
    SafetensorsWriter writer(path_, entries, metadata);
    for (size_t entry = 0; entry < entries.size(); ++entry) {
      std::vector<std::byte> bytes(file.tensors().at(entries[entry].name).bytes);
      file.read_bytes(file.tensors().at(entries[entry].name), 0, bytes);
      writer.write_bytes(entry, 0, bytes);
    }
    writer.file().replace();
  }

  DeviceModel model_{backend::make_cpu_backend()};
  TempFolder folder_;
  std::filesystem::path path_ = folder_.path() / "state.safetensors";
};

TEST_F(Checkpoint, KeepsEveryBitAndSavingChangesNone) {
  optim::Optimizer optimizer = after(3);
  optimizer.param_groups()[0]->lr_mult = 0.3;
  const std::string first = saved(optimizer);
  EXPECT_EQ(saved(optimizer), first);
  EXPECT_EQ(SafetensorsReader(path_).tensors().at("exp_avg/p0").dtype, "F8_E4M3");

  optim::Options other_seed = options();
  other_seed.seed = 8;
  optim::Optimizer fresh = model_.optimizer({.lr = 5}, other_seed);
  fresh.load_parameter_state(path_);
  EXPECT_EQ(saved(fresh), first);
  EXPECT_EQ(fresh.loss_scale(), 8);
  EXPECT_DOUBLE_EQ(fresh.values_in_force(0).lr, 0.07 * 0.3);
}

// The sample's state was rounded by version 1's random stream, so a run of today has other arrays.
TEST_F(Checkpoint, AVersion1FileStillLoadsWholeAndGoesOn) {
  const auto all_but_arrays = [&](const optim::Optimizer& optimizer) {
    saved(optimizer);
    Metadata metadata = SafetensorsReader(path_).metadata();
    metadata.erase("checksum");
    return metadata;
  };
  const Metadata expected = all_but_arrays(after(4));
  const auto sample = std::filesystem::path(OPTBENCH_TEST_DATA) / "checkpoint-v1.safetensors";
  optim::Optimizer resumed = after(0);
  resumed.load_parameter_state(sample);
  EXPECT_EQ(saved(resumed), contents(sample));
  resumed.step();
  EXPECT_EQ(all_but_arrays(resumed), expected);
}

TEST_F(Checkpoint, ANullCommonStepIsNeverWrittenAndIsTolerated) {
  optim::Optimizer optimizer = after(0);
  EXPECT_THAT(saved(optimizer), testing::Not(HasSubstr("common_step")));
  optimizer.step();
  EXPECT_EQ(optimizer.state_dict().progress.common_step, 1);
  saved(optimizer);
  rewrite([](Metadata& metadata) { metadata.at("common_step") = "null"; });
  optim::Optimizer fresh = after(0);
  fresh.load_parameter_state(path_);
  EXPECT_EQ(fresh.steps_of(1), 1);

  optim::StateDict state = optimizer.state_dict();
  state.progress.common_step = 9;
  for (auto& entry : state.progress.tensors) entry.second.step.reset();
  fresh.load_state_dict(state);
  EXPECT_EQ(fresh.steps_of(1), 9);
  fresh.set_gradient(0, nullptr);
  fresh.step();
  EXPECT_THAT(saved(fresh), testing::Not(HasSubstr("common_step")));
}

TEST_F(Checkpoint, AnyDamageIsRefusedByNameAndChangesNothing) {
  const std::string good = saved(after(3));
  optim::Optimizer optimizer = after(1);
  const std::string before = saved(optimizer);
  const auto load = [&](const std::string& bytes) {
    return refusal(
        [&] { optimizer.load_parameter_state(folder_.write("bad.safetensors", bytes)); });
  };
  for (size_t at = 0; at < good.size(); at += at + 80 < good.size() ? 7 : 1) {
    EXPECT_THAT(load(good.substr(0, at)), HasSubstr("bad.safetensors")) << at;
    std::string flipped = good;
    flipped[at] ^= 1;
    ASSERT_THAT(load(flipped), HasSubstr("bad.safetensors")) << at;
  }
  EXPECT_EQ(saved(optimizer), before);
}

TEST_F(Checkpoint, OneThatDoesNotFitSaysWhy) {
  saved(after(2));
  const auto into = [&](const Hyperparameters& values, const optim::Options& other) {
    return refusal([&] { model_.optimizer(values, other).load_parameter_state(path_); });
  };
  optim::Options other = options();
  EXPECT_THAT(into({.amsgrad = true}, other), HasSubstr("another algorithm"));
  other.formats.block = 64;
  EXPECT_THAT(into({}, other), AllOf(HasSubstr("state.safetensors"), HasSubstr("'p0' was saved as"),
                                     HasSubstr("fp8 per 32")));
  other.step.loss_scaling.dynamic = false;
  EXPECT_THAT(into({}, other), HasSubstr("loss scale is dynamic"));
  model_.parameters()[0].shape = {3, 1};
  EXPECT_THAT(into({}, options()), HasSubstr("should be 3x1"));
  model_.parameters()[0].name = "renamed";
  EXPECT_THAT(into({}, options()), HasSubstr("lacks parameter 'renamed'"));
  model_.parameters().erase(model_.parameters().begin());
  EXPECT_THAT(into({}, options()), HasSubstr("lacks its parameter 'p0'"));
  rewrite([](Metadata& metadata) { metadata.at("optbench_checkpoint") = "2"; });
  EXPECT_THAT(into({}, options()), HasSubstr("reads version 1"));

  optim::Optimizer optimizer = after(1);
  optim::StateDict state = optimizer.state_dict();
  state.arrays.at("master/p1").bytes.clear();
  EXPECT_THAT(refusal([&] { optimizer.load_state_dict(state); }),
              HasSubstr("'master/p1' is 1 F16 in 0 bytes"));
}

TEST_F(Checkpoint, ASaveThatFailsLeavesTheLastOne) {
  const std::string good = saved(after(1));
  const optim::Optimizer spoilt = after(1);
  spoilt.param_groups()[0]->values.lr = std::nan("");
  EXPECT_THAT(refusal([&] { saved(spoilt); }), HasSubstr("lr must be"));
  model_.parameters()[0].name = "\xff";
  EXPECT_THAT(refusal([&] { saved(after(1)); }), HasSubstr("not UTF-8"));
  EXPECT_EQ(contents(path_), good);
}

}  // namespace
}  // namespace optbench::test
