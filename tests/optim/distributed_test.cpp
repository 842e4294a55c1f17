#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "tests/support/rank_model.h"
#include "tests/support/refusal.h"

namespace optbench::test {
namespace {

using comm::Group;
using optim::BufferLayout;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<optim::Parameter> flat(const std::vector<int64_t>& lengths) {
  std::vector<optim::Parameter> parameters;
  parameters.reserve(lengths.size());
  for (const int64_t length : lengths)
    parameters.push_back({std::to_string(parameters.size()), {length}});
  return parameters;
}

std::pair<int64_t, int64_t> ends(const optim::Range& range) {
  return {range.begin, range.begin + range.length};
}

TEST(BufferLayout, IsMegatronsOnItsOwnExample) {
  const BufferLayout layout(flat({1000, 10, 300}), {.dp = 4}, {}, {.sharded = true});
  EXPECT_EQ(ends(layout.places[2].range), std::pair(0L, 300L));
  EXPECT_EQ(ends(layout.places[1].range), std::pair(320L, 330L));
  EXPECT_EQ(ends(layout.places[0].range), std::pair(384L, 1384L));
  EXPECT_EQ(layout.buffers.at(0).length, 1408);
  EXPECT_EQ(layout.owned(0, 0).length, 0);
  EXPECT_EQ(ends(layout.owned(0, 1)), std::pair(0L, 320L));
  EXPECT_EQ(ends(layout.owned(0, 2)), std::pair(320L, 672L));
  EXPECT_EQ(ends(layout.owned(0, 3)), std::pair(672L, 1000L));
}

TEST(BufferLayout, NoStateBlockStraddlesRanksAndThePiecesTile) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the cases should repeat
  for (int trial = 0; trial < 200; ++trial) {
    const int dp = 1 + static_cast<int>(random() % 7);
    const int block = 32 << (random() % 4);
    std::vector<int64_t> lengths(1 + random() % 6);
    for (int64_t& length : lengths) length = static_cast<int64_t>(random() % 3000);
    const BufferLayout layout(
        flat(lengths), {.dp = dp}, {.exp_avg = DType::fp8, .block = block},
        {.sharded = true, .bucket_size = static_cast<int64_t>(random() % 4000)});
    for (size_t index = 0; index < lengths.size(); ++index) {
      std::vector<Piece> pieces;
      for (int member = 0; member < dp; ++member) {
        const Piece& piece = pieces.emplace_back(layout.piece(index, member));
        EXPECT_TRUE(piece.length == 0 || piece.elements.first % block == 0);
      }
      EXPECT_EQ(coverage_error(pieces, lengths[index]), "");
    }
  }
}

TEST(Coverage, NamesAnElementWithNoOwnerOrTwo) {
  const auto fault = [](std::vector<Piece> pieces) { return coverage_error(pieces, 24); };
  const ElementMap left = shard_of({4, 6}, {1, 3}, 0).elements;
  const ElementMap right = shard_of({4, 6}, {1, 3}, 1).elements;
  EXPECT_EQ(fault({{right, 12}, {left.from(5), 7}, {left, 5}}), "");
  EXPECT_EQ(fault({{right, 12}, {left.from(6), 6}, {left, 5}}), "element 8 has no owner");
  EXPECT_EQ(fault({{right, 12}, {left.from(4), 8}, {left, 5}}), "element 7 has two owners");
  EXPECT_EQ(fault({{right, 11}, {left, 12}}), "element 23 has no owner");
  EXPECT_EQ(fault({{left, 12}}), "element 3 has no owner");
  EXPECT_EQ(fault({{right, 12}}), "element 0 has no owner");
  EXPECT_EQ(fault({{{}, 24}, {{}, 24}}), "element 0 has two owners");
  EXPECT_EQ(fault({{{}, 25}}), "a piece runs past its end");
  EXPECT_NE(fault({{{}, 24}, {right, 12}}), "");
  EXPECT_EQ(fault({}), "element 0 has no owner");
}

TEST(DistributedOptimizer, TheNormIsExactWhereRoundedSumsOfTheRanksAreNot) {
  // 1 + 2^-23 + 2^-48 is the square of a midpoint between two floats. Four terms of 2^-54 lift the
  // sum above it, but each is lost when it is added in double.
  comm::run_on_threads(4, [](const Group& world) {
    RankModel model(world, {.tp = 4});
    model.optimizer.zero_grad();
    for (size_t i = 0; i < 4 && world->rank() > 0; ++i) model.gradient(0)[i] = i < 2 ? 0x1p-27F : 0;
    if (world->rank() == 0)
      std::ranges::copy(std::array{1.0F, 0x1p-12F, 0x1p-12F, 0x1p-24F}, model.gradient(0).begin());
    const optim::StepResult result = model.optimizer.step();
    EXPECT_EQ(result.grad_norm, 1 + 0x1p-23F);
    EXPECT_EQ(result.num_zeros, 360 - 10);
  });
}

TEST(DistributedOptimizer, AnInfinityInOneUncountedReplicaSkipsTheStepOnAll) {
  comm::run_on_threads(4, [](const Group& world) {
    RankModel model(world, {.tp = 2, .dp = 2});
    const std::vector<float> before = model.weights(0);
    model.fill_gradients();
    if (world->rank() == 3) model.gradient(1)[0] = INFINITY;
    EXPECT_FALSE(model.optimizer.step().success);
    EXPECT_EQ(model.weights(0), before);
    EXPECT_TRUE(model.step().success);
  });
}

TEST(DistributedOptimizer, ADeferredGatherLeavesOtherRanksPartsStaleUntilTheHook) {
  comm::run_on_threads(2, [](const Group& world) {
    RankModel eager(world, {.dp = 2}, {}, {.sharded = true, .bucket_size = 1});
    RankModel deferred(world, {.dp = 2}, {}, {.sharded = true, .bucket_size = 1});
    deferred.optimizer.enable_pre_hook();
    const auto step_both = [&] { EXPECT_EQ(eager.step().grad_norm, deferred.step().grad_norm); };
    step_both();
    EXPECT_NE(deferred.weights(0), eager.weights(0));
    deferred.optimizer.pre_forward(0);
    EXPECT_EQ(deferred.weights(0), eager.weights(0));
    // Rank 0 owns all of the short tensor, in a bucket that the forward pass has not reached.
    EXPECT_EQ(deferred.weights(1) == eager.weights(1), world->rank() == 0);
    step_both();
    deferred.optimizer.disable_pre_hook();
    EXPECT_EQ(deferred.weights(1), eager.weights(1));
    step_both();
    EXPECT_EQ(deferred.weights(0), eager.weights(0));
  });
}

TEST(DistributedOptimizer, ACallersFinalisationReplacesTheUsualOne) {
  comm::run_on_threads(2, [](const Group& world) {
    const auto sum_only = [](optim::GradientFinaliser& gradients) {
      gradients.sum_over_data_parallel();
    };
    RankModel usual(world, {.dp = 2});
    RankModel summing(world, {.dp = 2}, {}, {.finalize_gradients = sum_only});
    EXPECT_EQ(summing.step().grad_norm, 2 * usual.step().grad_norm.value());
  });
}

TEST(DistributedOptimizer, APerTokenLossDividesByAllRanksTokens) {
  comm::run_on_threads(4, [](const Group& world) {
    RankModel usual(world, {.tp = 2, .dp = 2});
    RankModel by_token(world, {.tp = 2, .dp = 2}, {}, {.per_token_loss = true});
    by_token.optimizer.set_token_count(world->rank() < 2 ? 3 : 5);
    EXPECT_EQ(by_token.step().grad_norm, usual.step().grad_norm.value() / 4);
    EXPECT_THAT(refusal([&] { by_token.step(); }), HasSubstr("needs set_token_count"));
  });
}

TEST(DistributedOptimizer, ShortTransfersGiveTheSameBits) {
  comm::run_on_threads(6, [](const Group& world) {
    const comm::ProcessGroups groups = comm::make_process_groups(world, {.tp = 3, .dp = 2});
    std::vector<optim::Parameter> parameters = flat({500, 7, 101});
    for (optim::Parameter& parameter : parameters) parameter.placement.is_partial_over_tp = true;
    const auto norm_with = [&](size_t bytes) {
      optim::DistributedOptimizer optimizer(backend::make_cpu_backend({1, ""}), groups, parameters,
                                            {{}}, {}, {.transfer_bytes = bytes});
      for (size_t index = 0; index < parameters.size(); ++index) {
        for (int64_t i = 0; i < parameters[index].shape[0]; ++i)
          static_cast<float*>(optimizer.parameter(index).grad)[i] = weight_at(world->rank(), i) / 3;
      }
      return optimizer.step().grad_norm;
    };
    EXPECT_EQ(norm_with(1), norm_with(1 << 20));
  });
}

TEST(DistributedOptimizer, RanksThatWereGivenDifferentThingsAreRefusedTogether) {
  comm::run_on_threads(2, [](const Group& world) {
    const comm::ProcessGroups groups = comm::make_process_groups(world, {.dp = 2});
    const bool odd = world->rank() == 1;
    const auto refusal_of = [&](const std::vector<optim::Parameter>& parameters,
                                const ParamGroup& group, const optim::Options& options,
                                bool sharded) {
      return refusal([&] {
        optim::DistributedOptimizer(backend::make_cpu_backend({1, ""}), groups, parameters, {group},
                                    options, {.sharded = sharded});
      });
    };
    EXPECT_THAT(refusal_of(flat({odd ? 9 : 8}), {}, {}, true),
                HasSubstr("were not given the same parameters"));
    EXPECT_THAT(refusal_of(flat({8}), {.values = {}, .lr_mult = odd ? 2.0 : 1.0}, {}, true),
                HasSubstr("rank 1: its parameter groups"));
    EXPECT_THAT(refusal_of(flat({8}), {}, {}, odd), HasSubstr("rank 1: its options"));
    EXPECT_THAT(refusal_of(flat({8}), {}, {.seed = odd ? 1U : 0U}, true),
                HasSubstr("rank 1: its options"));
    const Schedule warm_up{.warmup_steps = 5};
    EXPECT_THAT(refusal_of(flat({8}), {}, {.step = {.schedule = odd ? warm_up : Schedule{}}}, true),
                HasSubstr("rank 1: its options"));
    EXPECT_EQ(refusal_of(flat({8}), {}, {.step = {.schedule = warm_up}}, true),
              "(it was accepted)");
    for (const LossScaling& other : {LossScaling{.scale = 8, .dynamic = true, .min_scale = 2},
                                     LossScaling{.scale = 8, .dynamic = true, .window = 5},
                                     LossScaling{.scale = 8, .dynamic = true, .hysteresis = 1}}) {
      const LossScaling own = odd ? other : LossScaling{.scale = 8, .dynamic = true};
      EXPECT_THAT(refusal_of(flat({8}), {}, {.step = {.loss_scaling = own}}, true),
                  HasSubstr("rank 1: its options"));
    }
    std::vector<optim::Parameter> tied = flat({8});
    if (odd) tied[0].placement.tie = optim::Tie::copy;
    EXPECT_THAT(refusal_of(tied, {}, {}, true), HasSubstr("rank 1: parameter '0' is tied"));
  });
}

TEST(DistributedOptimizer, NamesShardsAndIdsThatWouldMixTensorsAreRefused) {
  comm::run_on_threads(2, [](const Group& world) {
    const auto refusal_of = [&](const comm::Mesh& mesh, const optim::Placement& placement,
                                uint32_t id = 0) {
      return refusal([&] {
        optim::DistributedOptimizer(
            backend::make_cpu_backend({1, ""}), comm::make_process_groups(world, mesh),
            {{.name = "w", .shape = {8}, .id = id, .placement = placement}}, {{}});
      });
    };
    const int rank = world->rank();
    EXPECT_THAT(refusal_of({.pp = 2}, {}), HasSubstr("in parameter 'w', element 0 has two owners"));
    EXPECT_THAT(refusal_of({.dp = 2, .ep = 2}, {.is_expert = true}), HasSubstr("two owners"));
    EXPECT_THAT(refusal_of({.tp = 2}, {shard_of({8}, {0, 4}, 1)}),
                HasSubstr("element 0 has no owner"));
    const optim::Placement tied{.tie = rank == 0 ? optim::Tie::original : optim::Tie::copy};
    EXPECT_THAT(refusal_of({.pp = 2}, tied, rank),
                HasSubstr("the first and last stage were not given the same"));
    EXPECT_EQ(refusal_of({.pp = 2}, tied), "(it was accepted)");
  });
  comm::run_on_threads(4, [](const Group& world) {
    const comm::Mesh mesh{.tp = 2, .dp = 2};
    comm::ProcessGroups swapped = comm::make_process_groups(world, mesh);
    const TensorShard shard = shard_of({8}, {0, 4}, swapped.tp->rank());
    std::swap(swapped.tp, swapped.dp_cp);
    EXPECT_THAT(refusal([&] {
                  optim::DistributedOptimizer(backend::make_cpu_backend({1, ""}), swapped,
                                              {{.name = "w", .shape = {8}, .placement = {shard}}},
                                              {{}});
                }),
                HasSubstr("dp_cp were not given the same"));
  });
}

TEST(DistributedOptimizer, AParameterIsLeftOutOnAllOfItsRanksOrTheStepIsRefused) {
  comm::run_on_threads(4, [](const Group& world) {
    RankModel model(world, {.tp = 2, .dp = 2});
    for (int leaving = 1; leaving < 15; ++leaving) {
      if ((leaving >> world->rank()) % 2 == 1) model.optimizer.leave_out(0);
      EXPECT_THAT(refusal([&] { model.step(); }), HasSubstr("only some of its ranks"));
    }
    model.optimizer.leave_out(0);
    model.step();
    EXPECT_EQ(std::pair(model.optimizer.local().steps_of(0), model.optimizer.local().steps_of(1)),
              std::pair(0L, 1L));
  });
}

TEST(DistributedOptimizer, UnifiedGroupsAreInTheModelsOrderAndMayBeEmpty) {
  comm::run_on_threads(2, [](const Group& world) {
    const bool last = world->rank() == 0;
    optim::Grouping grouping = optim::group_parameters(
        {{.name = last ? "b.bias" : "a.weight", .shape = {2, 2}, .id = last ? 1 : 0}}, {});
    optim::unify_groups(*world, grouping);
    EXPECT_THAT(grouping.groups, ElementsAre(ParamGroup{}, ParamGroup{.values = {}, .wd_mult = 0}));
    EXPECT_EQ(grouping.parameters.at(0).group, last ? 1 : 0);
  });
}

}  // namespace
}  // namespace optbench::test
