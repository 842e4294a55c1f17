// The NCCL communicator on its stand-in, with threads as the ranks.
#include "lib/comm/nccl.h"

#include <gmock/gmock.h>
#include <nccl.h>

#include "lib/comm/host_values.h"
#include "lib/comm/threads.h"
#include "tests/support/collectives.h"
#include "tests/support/refusal.h"
#include "tests/support/run_case.h"

namespace optbench::test {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

class Nccl : public testing::Test {
 protected:
  void SetUp() override { stand_in::device_count() = 8; }
  void TearDown() override { stand_in::device_count() = 1; }

  static void on_gpus(int ranks,
                      const std::function<void(comm::Communicator&, backend::Backend&)>& body,
                      double timeout = 60) {
    comm::run_on_threads(
        ranks,
        [body](const comm::Group& world) {
          const backend::CudaOptions options{.device = world->rank() % stand_in::device_count()};
          const std::shared_ptr<backend::Backend> backend = backend::make_cuda_backend(options);
          body(*comm::make_nccl_communicator(world, options), *backend);
        },
        comm::Seconds(timeout));
  }

  static stand_in::NcclRecord clean_record() {
    stand_in::NcclRecord record = stand_in::take_nccl_record();
    EXPECT_THAT(record.broken_rules, IsEmpty());
    EXPECT_EQ(record.alive, 0);
    return record;
  }
};

TEST_F(Nccl, EveryCollectiveWorksOnTheWorldAndOnSplits) {
  on_gpus(5, [](comm::Communicator& world, backend::Backend& backend) {
    expect_collectives_work(world, backend);
    const comm::Group part =
        world.split("part", world.rank() == 4 ? -1 : world.rank() % 2, -world.rank());
    ASSERT_EQ(part == nullptr, world.rank() == 4);
    if (part) expect_collectives_work(*part, backend);
  });
  EXPECT_EQ(clean_record().aborted, 0);
}

TEST_F(Nccl, ALayoutOverItHasTheDigestOfOneRank) {
  const std::string words =
      "model=tiny steps=2 microbatches=2 checks=reference,topology,replicas,resume ";
  run::RunOptions options;
  options.nccl = run::NcclUse::always;
  const test::Run spread(words + "tp=2 dp=2 sequence_parallel=true use_distributed_optimizer=true",
                         options);
  EXPECT_EQ(spread.problems(), "");
  EXPECT_EQ(spread.result().tested.value().communicator, "nccl");
  EXPECT_EQ(spread.result().digest.value(), test::Run(words + "backend=cpu").result().digest);
  EXPECT_EQ(
      test::Run(
          "model=40x50 steps=2 tp=2 dp=2 reduce=native main_grads_dtype=bf16 fp8_recipe=blockwise "
          "fp8_param_gather=true use_distributed_optimizer=false,true",
          options)
          .problems(),
      "");
  EXPECT_GT(clean_record().operations, 0);
}

TEST_F(Nccl, MuonsMatricesAreDealtGatheredAndSummedOverIt) {
  const std::string words =
      "optimizer=muon muon_num_ns_steps=2 model=8x6+4x10+6x4 steps=2 microbatches=2 ";
  const std::string layout = words + "tp=2 dp=2 use_distributed_optimizer=true ";
  run::RunOptions options;
  options.nccl = run::NcclUse::always;
  const test::Run spread(layout, options);
  EXPECT_EQ(spread.problems(), "");
  EXPECT_EQ(spread.result().digest.value(), test::Run(words + "backend=cpu").result().digest);
  EXPECT_EQ(test::Run(layout + "muon_tp_mode=distributed", options).problems(), "");
  EXPECT_GT(clean_record().operations, 0);
}

TEST_F(Nccl, RanksThatShareAGpuGoThroughTheHostUnlessItIsDemanded) {
  stand_in::device_count() = 1;
  run::RunOptions options;
  options.nccl = run::NcclUse::where_possible;
  EXPECT_EQ(test::Run("model=300 steps=2 dp=2", options).result().tested.value().communicator,
            "threads");
  options.nccl = run::NcclUse::always;
  EXPECT_THAT(test::Run("model=300 steps=2 dp=2", options).result().reason,
              HasSubstr("a GPU for each rank"));
  EXPECT_EQ(clean_record().operations, 0);
}

TEST_F(Nccl, AnAsynchronousErrorAbortsEveryRank) {
  EXPECT_THAT(
      refusal<comm::RankError>([] {
        on_gpus(3, [](comm::Communicator& world, backend::Backend& backend) {
          const Memory memory = backend.allocate(12);
          if (world.rank() == 1) stand_in::break_next_nccl_operation();
          world.all_gather("the gather", memory.get(), 4);
        });
      }),
      AllOf(HasSubstr("rank 1 failed"), HasSubstr("the gather over the world: remote error")));
  EXPECT_EQ(clean_record().aborted, 3);
}

TEST_F(Nccl, ARankThatNeverComesIsNamedAndTheOthersAbort) {
  EXPECT_THAT(refusal<comm::RankError>([] {
                on_gpus(
                    2,
                    [](comm::Communicator& world, backend::Backend& backend) {
                      const Memory memory = backend.allocate(8);
                      if (world.rank() == 0) world.all_gather("the gather", memory.get(), 4);
                      // Rank 1 lets rank 0 launch its kernel, and is lost only then.
                      if (world.rank() == 1) comm::wait_for_all(world, "the gather");
                    },
                    3);
              }),
              HasSubstr("rank 1 ended early; rank 0 waited in the gather"));
  EXPECT_EQ(clean_record().aborted, 1);
}

TEST_F(Nccl, TheStandInCatchesWhatNcclForbids) {
  const auto broken_by =
      [](int ranks, const std::function<void(comm::Communicator&, backend::Backend&)>& body) {
        EXPECT_THROW(on_gpus(ranks, body), comm::RankError);
        return stand_in::take_nccl_record().broken_rules;
      };
  EXPECT_THAT(broken_by(1,
                        [](comm::Communicator& world, backend::Backend&) {
                          int on_host = 0;
                          world.all_gather("host memory", &on_host, sizeof on_host);
                        }),
              Contains(HasSubstr("device memory")));
  EXPECT_THAT(broken_by(2,
                        [](comm::Communicator& world, backend::Backend& backend) {
                          world.all_gather("unequal parts", backend.allocate(64).get(),
                                           4 + static_cast<size_t>(world.rank()));
                        }),
              Contains(HasSubstr("the same calls")));
  stand_in::device_count() = 1;
  EXPECT_THAT(broken_by(2, [](comm::Communicator&, backend::Backend&) {}),
              Contains(HasSubstr("share a GPU")));

  ncclUniqueId id{};
  ncclComm_t handle = nullptr;
  ncclConfig_t config{.blocking = 0};
  ncclGetUniqueId(&id);
  ASSERT_EQ(ncclCommInitRankConfig(&handle, 1, id, 0, &config), ncclInProgress);
  EXPECT_EQ(ncclAllGather(nullptr, nullptr, 0, ncclUint8, handle, nullptr), ncclInvalidUsage);
  ncclCommDestroy(handle);
  EXPECT_THAT(stand_in::take_nccl_record().broken_rules,
              testing::ElementsAre(HasSubstr("settled"), HasSubstr("finalise")));
}

}  // namespace
}  // namespace optbench::test
