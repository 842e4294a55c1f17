// Faults planted around the distributed optimizer, and the checks that must see them.
#include <gmock/gmock.h>

#include <atomic>
#include <future>

#include "lib/comm/threads.h"
#include "lib/core/errors.h"
#include "lib/optim/distributed/gradient_finaliser.h"
#include "lib/run/rank_setup.h"
#include "lib/subject/forwarding_backend.h"
#include "lib/subject/watched_group.h"
#include "tests/support/refusal.h"
#include "tests/support/run_case.h"
#include "tests/support/temp_folder.h"

namespace optbench::test {
namespace {

using optim::GradientFinaliser;
using testing::AllOf;
using testing::Contains;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using verify::Status;

const std::string kShort = "steps=2 backend=cpu use_distributed_optimizer=true layers=1 ";

subject::FaultHooks watched_by(const subject::Watcher& watcher) {
  subject::FaultHooks hooks;
  hooks.wrap_world = [watcher](comm::Group world) {
    return std::make_shared<subject::WatchedGroup>(std::move(world), watcher);
  };
  return hooks;
}

// Flips bits of the first word that one rank gets from a collective.
subject::FaultHooks flipping(std::string_view what, int rank, uint32_t bits = 1) {
  return watched_by([=](const subject::Call& call, const std::function<void()>& proceed) {
    proceed();
    if (call.what == what && call.world_rank == rank && call.result != nullptr)
      *static_cast<uint32_t*>(call.result) ^= bits;
  });
}

subject::FaultHooks dropping(std::string_view what) {
  return watched_by([=](const subject::Call& call, const std::function<void()>& proceed) {
    if (call.what != what) proceed();
  });
}

verify::Failure topology_failure(const std::string& words, const subject::FaultHooks& hooks) {
  const test::Run run(words + " checks=topology", hooks);
  EXPECT_EQ(run.result().status, Status::fail) << words;
  return run.check("topology").failure.value_or(verify::Failure{});
}

TEST(TopologyCheck, SeesEachPartOfTheFinalisationThatIsLeftOut) {
  const std::string words = kShort + "layers=2 tp=2 pp=2 dp=2 sequence_parallel=true";
  for (const char* reduce : {" reduce=ordered", " reduce=native"}) {
    std::vector<std::string> tensors;
    for (int omitted = 0; omitted < 4; ++omitted) {
      subject::FaultHooks hooks;
      hooks.finalize_gradients = [omitted](GradientFinaliser& gradients) {
        if (omitted != 0) gradients.sum_over_data_parallel();
        if (omitted != 1) gradients.sum_over_tensor_parallel();
        if (omitted != 2) gradients.sum_tied_embeddings();
        if (omitted != 3) gradients.scale(0.5);
      };
      const verify::Failure failure = topology_failure(words + reduce, hooks);
      EXPECT_EQ(failure.state, "grad");
      tensors.push_back(failure.tensor);
    }
    EXPECT_THAT(tensors[1], testing::AnyOf(HasSubstr("ln_"), HasSubstr("c_proj.bias")));
    EXPECT_EQ(tensors[2], "wte.weight");
  }
}

TEST(TopologyCheck, SeesAMeanOfMicrobatchesWhereTokensShouldCount) {
  subject::FaultHooks hooks;
  hooks.finalize_gradients = [](GradientFinaliser& gradients) {
    gradients.sum_over_data_parallel();
    gradients.scale(0.5);
  };
  EXPECT_EQ(topology_failure(kShort + "dp=2 calculate_per_token_loss=true", hooks).state, "grad");
}

TEST(TopologyCheck, NamesTheRankAndTheLogicalElementOfOneWrongBit) {
  // Rank 3 has the second half of rows 8 to 15.
  const verify::Failure failure =
      topology_failure("model=16x32 steps=1 backend=cpu use_distributed_optimizer=true tp=2 dp=2",
                       flipping(optim::kGradientReduceScatter, 3, 1 << 8));
  EXPECT_EQ(std::tuple(failure.step, failure.rank, failure.tensor, failure.index),
            std::tuple(1, 3, "weight", 384));
}

TEST(TopologyCheck, SeesANormOrAnFp8ScaleThatIsNotReduced) {
  EXPECT_EQ(topology_failure(kShort + "tp=2", dropping("the gradient norm")).state, "grad_norm");
  for (const char* layout : {"tp=2", "dp=2"}) {
    EXPECT_THAT(topology_failure(kShort + "fp8_recipe=tensorwise fp8_param_gather=true " + layout,
                                 dropping(optim::kAmaxReduce))
                    .state,
                HasSubstr("param"));
  }
}

TEST(TopologyCheck, ABoundAdmitsAnotherOrderButNotASmallError) {
  const std::string words = kShort + "dp=4 microbatches=8 reduce=native ";
  const test::Run honest(words + "checks=topology");
  EXPECT_EQ(honest.check("topology").kind, "bound");
  EXPECT_THAT(honest.check("topology").value, AllOf(testing::Gt(0), testing::Le(1)));
  EXPECT_THAT(honest.result().findings.exceptions, Contains(HasSubstr("--reduce native")));
  EXPECT_FALSE(honest.result().digest);
  EXPECT_TRUE(topology_failure(words, flipping(optim::kGradientReduceScatter, 1, 1 << 12)).bound);
  EXPECT_THAT(
      test::Run(words + "model=64 layers=all microbatches=64 main_grads_dtype=bf16").warnings(),
      HasSubstr("a lost microbatch could go unseen"));
}

TEST(TopologyCheck, CannotBeLeftOutWhereTheOtherChecksTrustTheSubjectsGradient) {
  subject::FaultHooks hooks;
  hooks.finalize_gradients = [](GradientFinaliser&) {};
  for (const char* layout : {"dp=3", "dp=2 reduce=native", "dp=2"})
    EXPECT_EQ(test::Run(kShort + "checks=reference,step,replicas " + layout, hooks).result().status,
              Status::fail)
        << layout;
}

TEST(TopologyCheck, SeesAWrongSumInATensorParallelNetwork) {
  subject::FaultHooks hooks;
  hooks.finalize_gradients = [](GradientFinaliser&) {};
  const std::string words = "grads=backprop steps=2 backend=cpu tp=2 ";
  EXPECT_EQ(test::Run(words + "checks=topology", hooks).result().status, Status::pass);
  EXPECT_EQ(topology_failure(words + "sequence_parallel=true", hooks).tensor, "norm.weight");
}

TEST(ReplicasCheck, SeesAGatheredParameterThatOnlyOneRankHasWrong) {
  const test::Run run("model=1000 steps=2 backend=cpu use_distributed_optimizer=true dp=4",
                      flipping(optim::kParameterGather, 2));
  EXPECT_EQ(run.check("reference").status, Status::pass);
  const verify::Failure failure = run.check("replicas").failure.value();
  EXPECT_EQ(std::tuple(failure.rank, failure.against, failure.state, failure.index),
            std::tuple(2, 1, "param", 0));
}

TEST(ReplicasCheck, SeesAnyReplicaWhoseGradientOrNormDiffers) {
  const std::string words = "model=1000 steps=2 backend=cpu dp=2 reduce=native ";
  EXPECT_EQ(test::Run(words, flipping(optim::kGradientAllReduce, 1))
                .check("replicas")
                .failure.value()
                .state,
            "grad");
  const auto spoil_norm =
      watched_by([](const subject::Call& call, const std::function<void()>& proceed) {
        proceed();
        if (call.what == "the gradient norm" && call.world_rank == 1)
          *static_cast<double*>(call.result) *= 1.01;
      });
  EXPECT_EQ(test::Run(words, spoil_norm).check("replicas").failure.value().state, "grad_norm");
  EXPECT_THAT(test::Run(words + "checks=reference").warnings(), HasSubstr("replicas not checked"));
}

TEST(ReshardCheck, SeesAStateThatALoadGotWrong) {
  const std::string words =
      "model=4096 steps=4 backend=cpu use_distributed_optimizer=true dp=2 reshard_to=dp4 "
      "sharding_type=dp_zero_gather_scatter ";
  const verify::Failure failure =
      test::Run(words, flipping("the scatter of state", 3)).check("resume").failure.value();
  EXPECT_EQ(std::tuple(failure.step, failure.rank, failure.state, failure.index),
            std::tuple(2, 3, "resumed exp_avg", 3072));

  const test::Run rescaled(words + "moment_dtype=fp8");
  EXPECT_EQ(std::pair(rescaled.check("resume").status, rescaled.check("resume").kind),
            std::pair(Status::pass, std::string("bound")));
  EXPECT_THAT(rescaled.warnings(), HasSubstr("resume saw only the load"));
  EXPECT_TRUE(test::Run(words + "moment_dtype=fp8", flipping("the scatter of state", 3, 8))
                  .check("resume")
                  .failure.value()
                  .bound);
}

TEST(Exceptions, AreDeclaredExactlyWhereTheDigestMayChange) {
  const std::string words =
      "steps=2 backend=cpu microbatches=4 checks=reference moment_dtype=fp8 "
      "use_distributed_optimizer=true ";
  for (const auto& [formats, layout, exception] :
       {std::tuple{"model=64x64 state_block=32", " tp=2 dp=2", ""},
        {"state_block=32", " dp=4", ""},
        {"state_block=32", " tp=2", "tp cuts the state's blocks"},
        {"state_block=tensor", " dp=2", "a rank's piece"}}) {
    const test::Run spread(words + formats + layout);
    EXPECT_EQ(spread.result().status, Status::pass);
    const bool is_same = spread.result().digest == test::Run(words + formats).result().digest;
    EXPECT_EQ(is_same, *exception == 0) << formats << layout;
    if (is_same) {
      EXPECT_THAT(spread.result().findings.exceptions, IsEmpty());
    } else {
      EXPECT_THAT(spread.result().findings.exceptions, Contains(HasSubstr(exception)));
      EXPECT_THAT(spread.warnings(), HasSubstr("drift not checked"));
    }
  }
}

TEST(Drift, OverRanksIsThatOfOneRank) {
  const std::string words =
      "steps=20 backend=cpu microbatches=2 moment_dtype=bf16 checks=drift max_drift=1e-6 layers=1 ";
  const test::Run one(words);
  const test::Run spread(words + "tp=2 dp=2 use_distributed_optimizer=true");
  EXPECT_NEAR(spread.check("drift").value, one.check("drift").value, 1e-12);
  EXPECT_EQ(spread.check("drift").compared, one.check("drift").compared);
  EXPECT_EQ(spread.check("drift").failure.value().index, one.check("drift").failure.value().index);
  EXPECT_EQ(spread.result().findings.drift.value().tensors.size(),
            one.result().findings.drift.value().tensors.size());
}

TEST(RankSetup, ADeviceThatOneRankCannotQueryEndsTheCaseOnAllWithItsCause) {
  struct Mute final : subject::ForwardingBackend {
    using ForwardingBackend::ForwardingBackend;
    backend::Description describe() const override { throw ResourceError("the device is gone"); }
  };
  std::atomic<int> made = 0;
  run::RunOptions options;
  options.make_backend = [&](const suite::CaseConfig& config) {
    const std::shared_ptr<backend::Backend> backend = run::make_backend(config);
    return made++ == 0 ? std::make_shared<Mute>(backend) : backend;
  };
  const test::Run run("model=300 steps=2 backend=cpu dp=2", options);
  EXPECT_EQ(run.result().status, Status::error);
  EXPECT_THAT(run.result().reason, HasSubstr(": the device is gone"));
}

// Why the ranks cannot start, if the checkpoint's folder is gone before they look for it.
std::string unseen_folder_refusal(const std::string& words) {
  const suite::Case test = select("model=300 steps=2 backend=cpu dp=2 " + words).cases.at(0);
  const TempFolder parent;
  run::RunOptions options;
  options.checkpoint_folder = parent.path();
  std::string reason;
  comm::run_on_threads(2, [&](const comm::Group& world) {
    subject::WatchedGroup watched(
        world, [&](const subject::Call& call, const std::function<void()>& proceed) {
          if (call.what == "the name of a checkpoint folder" && call.world_rank == 0)
            std::filesystem::remove_all(parent.path());
          proceed();
        });
    const std::string own =
        refusal<ResourceError>([&] { run::set_up_rank(test, true, options, watched); });
    if (world->rank() == 0) reason = own;
  });
  return reason;
}

TEST(RankSetup, AFolderThatIsNotSharedGetsOnlyAdviceThatTheCaseCanTake) {
  EXPECT_THAT(unseen_folder_refusal(""), EndsWith("or use --checkpoint state_dict"));
  EXPECT_THAT(unseen_folder_refusal("reshard_to=dp1"), EndsWith("that all hosts share"));
}

TEST(LostRanks, OneThatThrowsEndsItsCaseAndNoOther) {
  const test::Run run(
      "model=300 steps=2 backend=cpu dp=2,4,3",
      watched_by([](const subject::Call& call, const std::function<void()>& proceed) {
        if (call.world_rank == 3 && call.what == "the gradient norm")
          throw std::runtime_error("a cable came loose");
        proceed();
      }));
  EXPECT_EQ(run.results().at(0).status, Status::pass);
  EXPECT_EQ(run.results().at(1).reason, "rank 3 failed: a cable came loose");
  EXPECT_EQ(run.results().at(2).status, Status::pass);
  EXPECT_THAT(run.problems(), HasSubstr("NO VERDICT"));
}

TEST(LostRanks, OneThatHangsEndsTheRunAndKeepsTheFinishedCases) {
  const auto release = std::make_shared<std::promise<void>>();
  subject::FaultHooks hooks =
      watched_by([release](const subject::Call& call, const std::function<void()>& proceed) {
        if (call.world_rank == 2 && call.what == optim::kGradientAllReduce)
          release->get_future().wait();
        proceed();
      });
  run::RunOptions options;
  options.timeout = comm::Seconds(3);
  {
    const test::Run run("model=300 steps=2 backend=cpu checkpoint=none dp=2,3,1",
                        std::exchange(hooks, {}), options);
    EXPECT_EQ(run.results().at(0).status, Status::pass);
    EXPECT_THAT(run.results().at(1).reason, AllOf(HasSubstr("rank 2 did not answer"),
                                                  HasSubstr("the gradient all-reduce over dp_cp")));
    EXPECT_EQ(run.results().at(2).status, Status::error);
  }
  // It wakes after all that the run had is gone, and must end without touching any of that.
  release->set_value();
  while (release.use_count() > 1) std::this_thread::yield();
}

}  // namespace
}  // namespace optbench::test
