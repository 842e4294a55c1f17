// What is Muon's own in the library. backend/every_rule_test.cpp has what every rule inherits.
#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "lib/run/layout_cost.h"
#include "tests/support/rank_model.h"
#include "tests/support/refusal.h"
#include "tests/support/run_case.h"

namespace optbench::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// One layer, with a fused QKV weight of 12x36.
constexpr const char* kMuonCase =
    "optimizer=muon model=gpt2:layers=1+hidden=12+ffn=16+heads=4+vocab=16+positions=4 backend=cpu "
    "threads=1 steps=2 lr=0.01 clip_grad=0.25 ";

std::string muon_case(const std::string& more) { return kMuonCase + more; }

suite::CasePlan muon_plan(const std::string& words) {
  const suite::Case test = select(words).cases.at(0);
  return suite::plan_case(test.config, *test.model, test.steps);
}

const subject::TensorRecord& tensor_of(const suite::CasePlan& plan, const std::string& name) {
  return *std::ranges::find(plan.tensors, name, &subject::TensorRecord::name);
}

std::set<std::string> digests_of(const test::Run& run) {
  EXPECT_EQ(run.problems(), "");
  std::set<std::string> digests;
  for (const run::CaseResult& result : run.results())
    digests.insert(result.digest.value_or("none"));
  return digests;
}

TEST(MuonFlags, OnlyHiddenMatricesTakeMuonUnlessAPatternSaysOtherwise) {
  const auto rules = [](const std::string& more) {
    const suite::CasePlan plan = muon_plan(muon_case(more));
    std::string names;
    for (const char* name : {"wte.weight", "wpe.weight", "h.0.ln_1.weight",
                             "h.0.attn.c_attn.weight", "h.0.mlp.c_fc.weight"})
      names += tensor_of(plan, name).storage.rule().name + " ";
    return names;
  };
  EXPECT_EQ(rules(""), "adam adam adam muon muon ");
  EXPECT_EQ(rules("muon_scalar_optimizer=lion"), "lion lion lion muon muon ");
  EXPECT_EQ(rules("subject=scalar"), "adam adam adam muon muon ");
  EXPECT_EQ(rules("optimizer_for=wpe=muon,c_fc=adamw sgd_params=mlp,ln_1"),
            "adam muon sgd muon adam ");
  EXPECT_EQ(rules("optimizer=adam optimizer_for=c_attn.weight=muon"), "adam adam adam muon adam ");
  EXPECT_THAT(refusal([] { select("optimizer_for=mlp"); }), HasSubstr("PATTERN=RULE"));
  EXPECT_THAT(refusal([] { select("optimizer_for=mlp=moon"); }), HasSubstr("muon"));
  EXPECT_THAT(select("optimizer_for=nothing=lion").cases.at(0).warnings,
              ElementsAre("--optimizer-for 'nothing' matches no tensor"));
}

TEST(MuonFlags, ChainedRulesKeepTheirOwnValuesOfFieldsWithOneName) {
  const suite::CasePlan plan =
      muon_plan(muon_case("sgd_params=mlp muon_momentum=0.5 sgd_momentum=0.25 adam_eps=0.125"));
  const auto values = [&](const char* name) {
    return plan.recipe.groups.at(tensor_of(plan, name).group).values;
  };
  EXPECT_EQ(values("h.0.attn.c_attn.weight").momentum, 0.5);
  EXPECT_EQ(values("h.0.attn.c_attn.weight").eps, 1e-15);
  EXPECT_EQ(values("h.0.mlp.c_fc.weight").momentum, 0.25);
  EXPECT_EQ(values("wte.weight").eps, 0.125);
}

TEST(MuonFlags, FusedWeightsAreCutIntoQKAndV) {
  const auto matrices = [](const std::string& more) {
    return tensor_of(muon_plan(muon_case(more)), "h.0.attn.c_attn.weight").matrices;
  };
  EXPECT_EQ(matrices(""), (MatrixLayout{1, 12, 36, 3}));
  EXPECT_EQ(matrices("muon_no_split_qkv=true"), std::nullopt);
  EXPECT_EQ(matrices("tp=2 muon_tp_mode=blockwise"), (MatrixLayout{1, 12, 36, 6}));
  const workload::Model grouped{.tensors = {}, .query_heads = 8, .key_heads = 2};
  EXPECT_EQ(grouped.qkv_matrices({"attention.linear_qkv.weight", {48, 32}}),
            (MatrixLayout{1, 48, 32, 1, {16, 4, 4}}));
  EXPECT_EQ(grouped.qkv_matrices({"attention.qkv_proj.weight", {48, 32}}),
            (MatrixLayout{1, 48, 32, 1, {32, 8, 8}}));
}

TEST(MuonFlags, WhatCannotBeCheckedIsRefused) {
  for (const auto& [words, cause] : std::vector<std::pair<std::string, std::string>>{
           {"tp=2 moment_dtype=fp8", "a --state-block that tp 2 does not cut"},
           {"tp=2 muon_tp_mode=blockwise muon_split_qkv=false", "only with Q, K and V split"},
           {"tp=2 muon_tp_mode=distributed model=5x3", "into equal blocks"},
           {"tp=2 muon_tp_mode=blockwise reshard_to=tp4", "only under --muon-tp-mode duplicated"},
           {"gemm=native low_memory=true", "cannot replay Muon"}}) {
    const std::string request = muon_case(words);
    EXPECT_THAT(refusal([&] { select(request); }), HasSubstr(cause));
  }
}

TEST(MuonRuns, StacksAndEveryScaleEqualTheReference) {
  const test::Run run(muon_case(
      "model=2x3x5+4x2x2x3+0x4+7x3 optimizer_for=weight=muon checks=reference "
      "muon_scale_mode=spectral,shape_scaling,unit_rms_norm muon_extra_scale_factor=0.2"));
  EXPECT_EQ(digests_of(run).size(), 3);
}

TEST(MuonRuns, AWrongSettingInTheLibraryIsCaught) {
  for (const auto& change : {std::pair{"ns_steps", 4.0}, {"nesterov", 0.0}, {"scale_mode", 1.0}}) {
    subject::FaultHooks hooks;
    hooks.change_setup = [&](subject::LibrarySetup& setup, const comm::Mesh& /*mesh*/) {
      setup.members.front().values.set(change.first, change.second);
    };
    const test::Run run(muon_case("muon_nesterov=true checks=reference"), hooks);
    EXPECT_EQ(run.check("reference").status, verify::Status::fail) << change.first;
  }
}

TEST(MuonRanks, DuplicatedHasOneRanksDigestBlockwiseItsOwnAndDistributedNone) {
  const std::string words =
      muon_case("checks=reference,topology,replicas,resume microbatches=2 optimizer_for=wte=muon ");
  const std::set<std::string> alone = digests_of(test::Run(words));
  EXPECT_EQ(digests_of(test::Run(words + "tp=2 dp=2 use_distributed_optimizer=true,false")), alone);
  const std::set<std::string> blockwise = digests_of(
      test::Run(words + "tp=2 dp=1,2 use_distributed_optimizer=true muon_tp_mode=blockwise"));
  EXPECT_EQ(blockwise.size(), 1);
  EXPECT_NE(blockwise, alone);
  EXPECT_THAT(digests_of(test::Run(words + "tp=2 muon_tp_mode=distributed")), ElementsAre("none"));
}

TEST(MuonRanks, DistributedIsJudgedByTheMatrixCheckEvenIfOnlyTopologyIsAskedFor) {
  const std::string words = muon_case("model=32x48 tp=2 muon_tp_mode=distributed checks=topology");
  EXPECT_EQ(test::Run(words).check("step").status, verify::Status::pass);
  subject::FaultHooks hooks;
  hooks.change_setup = [](subject::LibrarySetup& setup, const comm::Mesh& /*mesh*/) {
    setup.options.muon_tp_mode = optim::TpMode::blockwise;
  };
  EXPECT_EQ(test::Run(words, hooks).check("step").status, verify::Status::fail);
}

TEST(MuonRanks, ThePlanHasEachRanksBytes) {
  for (const char* layout : {"",
                             "tp=2 dp=2 muon_tp_mode=duplicated,distributed,blockwise "
                             "use_distributed_optimizer=true reduce=native"}) {
    const test::Run run(muon_case("steps=1 checks=step,replicas ") + layout);
    EXPECT_EQ(run.problems(), "");
    for (const run::CaseResult& result : run.results()) {
      const suite::Case& test = *result.test;
      std::vector<size_t> planned;
      for (const optim::RankCost& rank :
           run::cost_of_case(suite::plan_case(test.config, *test.model, test.steps)).ranks)
        planned.push_back(rank.peak());
      EXPECT_EQ(result.allocated_bytes, planned) << test.id;
    }
  }
}

TEST(MuonRanks, ScratchIsAFewCopiesOfTheLargestMatrix) {
  const size_t largest = sizeof(float) * 768 * 3072;
  const size_t scratch = run::cost_of_case(muon_plan("optimizer=muon model=gpt2")).ranks[0].stages;
  EXPECT_GT(scratch, largest);
  EXPECT_LT(scratch, 3 * largest);
}

TEST(MuonRanks, TheDearestMatrixGoesFirstToTheLeastLoadedRank) {
  // The second has the most elements, and the least work.
  const std::vector<optim::Parameter> parameters{
      {"a", {48, 48}}, {"b", {2, 4096}}, {"c", {64, 64}}, {"d", {48, 48}}, {"e", {300}}};
  std::vector<Storage> storages(4, storage_of({}, defaults_of(Algorithm::muon)));
  storages.push_back(storage_of({}));
  const optim::BufferLayout layout(parameters, {.dp = 2}, {}, {.sharded = true}, storages);
  std::vector<int> owners;
  for (const optim::BufferLayout::Place& place : layout.places)
    owners.push_back(place.owner.value_or(-1));
  EXPECT_THAT(owners, ElementsAre(1, 1, 0, 1, -1));
  EXPECT_EQ(layout.owned(2, 0).length, 64 * 64);
  EXPECT_EQ(layout.owned(2, 1).length, 0);
}

// Every rank has the same gradients, so their mean is exact.
TEST(MuonRanks, SlicesOfUnequalLengthArriveWholeInManyRounds) {
  const std::vector<optim::Parameter> matrices{{"a", {9, 30}}, {"b", {5, 5}}, {"c", {20, 7}}};
  const auto weights_under = [&](int dp) {
    std::vector<std::vector<float>> all(static_cast<size_t>(dp));
    comm::run_on_threads(dp, [&](const comm::Group& world) {
      optim::DistributedOptimizer optimizer(
          backend::make_cpu_backend({1, ""}), comm::make_process_groups(world, {.dp = dp}),
          matrices, {{defaults_of(Algorithm::muon)}}, {}, {.sharded = true, .transfer_bytes = 256});
      for (size_t index = 0; index < matrices.size(); ++index) {
        for (int64_t i = 0; i < element_count(matrices[index].shape); ++i)
          static_cast<float*>(optimizer.parameter(index).grad)[i] = weight_at(index, i * i);
      }
      EXPECT_TRUE(optimizer.step().success);
      for (size_t index = 0; index < matrices.size(); ++index)
        std::copy_n(static_cast<const float*>(optimizer.parameter(index).data),
                    element_count(matrices[index].shape), std::back_inserter(all[world->rank()]));
    });
    return all;
  };
  EXPECT_THAT(weights_under(4), testing::Each(weights_under(1).front()));
}

// The update of a fused 32x24 weight with two query groups, from zero weights at an lr of 1.
std::vector<float> fused_update(int tp, size_t dimension, optim::TpMode mode) {
  const Shape shape{32, 24};
  std::vector<float> update(static_cast<size_t>(element_count(shape)));
  comm::run_on_threads(tp, [&](const comm::Group& world) {
    const TensorShard shard = shard_of(shape, {dimension, shape[dimension] / tp}, world->rank());
    Hyperparameters values = defaults_of(Algorithm::muon);
    values.lr = 1;
    optim::DistributedOptimizer optimizer(backend::make_cpu_backend({1, ""}),
                                          comm::make_process_groups(world, {.tp = tp}),
                                          {{.name = "qkv",
                                            .shape = shape,
                                            .placement = {shard},
                                            .matrices = MatrixLayout{1, 32, 24, 1, {8, 4, 4}}}},
                                          {{values}}, {.muon_tp_mode = mode});
    auto* const gradient = static_cast<float*>(optimizer.parameter(0).grad);
    for (int64_t i = 0; i < shard.length(); ++i) {
      const auto element = static_cast<float>(shard.elements.logical(i));
      gradient[i] = std::sin(element * element);
    }
    EXPECT_TRUE(optimizer.step().success);
    const auto* weights = static_cast<const float*>(optimizer.parameter(0).data);
    for (int64_t i = 0; i < shard.length(); ++i) update[shard.elements.logical(i)] = weights[i];
  });
  return update;
}

double relative_distance(const std::vector<float>& values, const std::vector<float>& expected) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    error += std::pow(values[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

// On a well-conditioned matrix, two honest bf16 iterations differ by a few percent.
TEST(MuonRanks, DistributedIsOneRanksUpdateButForRoundingAndBlockwiseIsNot) {
  using optim::TpMode;
  const std::vector<float> alone = fused_update(1, 0, TpMode::duplicated);
  for (const size_t dimension : {0, 1}) {
    EXPECT_EQ(fused_update(2, dimension, TpMode::duplicated), alone);
    EXPECT_LT(relative_distance(fused_update(2, dimension, TpMode::distributed), alone), 0.1);
    EXPECT_GT(relative_distance(fused_update(2, dimension, TpMode::blockwise), alone), 0.2);
  }
}

TEST(MuonRuns, GroupsOfRowsEqualTheReference) {
  std::vector<float> gradient(32 * 24);
  for (size_t i = 0; i < gradient.size(); ++i) gradient[i] = std::sin(static_cast<float>(i * i));
  reference::Update update{.values = defaults_of(Algorithm::muon),
                           .matrices = {1, 32, 24, 1, {8, 4, 4}}};
  update.values.lr = 1;
  std::vector<float> weights(gradient.size());
  std::vector<float> momentum(gradient.size());
  PerSlot<std::span<float>> moments;
  moments[Slot::momentum_buffer] = momentum;
  reference::apply(update, gradient, weights, moments);
  EXPECT_EQ(fused_update(1, 0, optim::TpMode::duplicated), weights);
}

}  // namespace
}  // namespace optbench::test
