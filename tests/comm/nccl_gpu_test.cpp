// NCCL with one thread for each GPU, which needs no MPI. The stand-in's program runs it too.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cstdlib>

#include "lib/comm/nccl.h"
#include "lib/comm/threads.h"
#include "lib/run/launch.h"
#include "tests/support/collectives.h"
#include "tests/support/run_case.h"

namespace optbench::test {
namespace {

class NcclOnEachGpu : public testing::Test {
 protected:
  void SetUp() override {
    std::string problem = backend::cuda_status().problem;
    if (problem.empty()) problem = comm::nccl_problem();
    if (problem.empty()) return;
    // The GPU kit sets this, so that a missing GPU or NCCL is a failure and not a skip.
    ASSERT_EQ(std::getenv("OPTBENCH_REQUIRE_GPU"), nullptr) << problem;
    GTEST_SKIP() << problem;
  }

  static test::Run over_nccl(const std::string& words) {
    run::RunOptions options;
    options.timeout = kTimeout;
    EXPECT_EQ(run::start_ranks("nccl", options), nullptr);
    return test::Run(words + " backend=cuda use_distributed_optimizer=true", options);
  }

  static constexpr comm::Seconds kTimeout{60};
  // Sums over more ranks would not be exact in bf16.
  const int gpus_ = std::min(backend::cuda_device_count(), 8);
};

// The optimizer calls no collective in a group of one rank, so on one GPU only this test does.
TEST_F(NcclOnEachGpu, EveryCollectiveWorksOnTheWorldAndOnASplit) {
  const auto body = [](const comm::Group& threads) {
    backend::choose_cuda_device(threads->rank());
    const std::shared_ptr<backend::Backend> gpu = backend::make_cuda_backend();
    const comm::Group world = comm::make_nccl_communicator(threads, {});
    expect_collectives_work(*world, *gpu);
    expect_collectives_work(*world->split("half", world->rank() % 2, -world->rank()), *gpu);
  };
  comm::run_on_threads(gpus_, body, kTimeout);
}

TEST_F(NcclOnEachGpu, AShardedCasePassesAndItsCommandAsksForNccl) {
  const test::Run run = over_nccl(fmt::format("model=40x50+7 steps=2 dp={}", gpus_));
  ASSERT_EQ(run.problems(), "");
  EXPECT_EQ(run.result().tested.value().communicator, "nccl");
  EXPECT_THAT(run.result().repro,
              testing::AllOf(testing::StartsWith("optbench "), testing::EndsWith(" --comm nccl")));
}

TEST_F(NcclOnEachGpu, MoreRanksThanGpusAreAnError) {
  const test::Run run = over_nccl(fmt::format("model=40 dp={}", backend::cuda_device_count() + 1));
  EXPECT_EQ(run.result().status, verify::Status::error);
  EXPECT_THAT(run.result().reason, testing::HasSubstr("a GPU for each rank, and 2 share one"));
}

}  // namespace
}  // namespace optbench::test
