// A GPU's memory, on the host stand-in: what a sanitizer can see of it, and the copies that reach
// it.
#include <cuda_runtime.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <numeric>
#include <random>

#include "lib/backend/cpu_backend.h"
#include "lib/backend/cuda_backend.h"
#include "lib/comm/threads.h"
#include "lib/core/host/thread_pool.h"
#include "lib/optim/distributed/optimizer.h"
#include "lib/optim/state_layout.h"
#include "lib/subject/faults/fault.h"
#include "lib/subject/mirrored_backend.h"
#include "tests/support/device_model.h"
#include "tests/support/refusal.h"
#include "tests/support/run_case.h"

namespace optbench::test {
namespace {

using stand_in::take_copy_counts;
using testing::Each;

std::string problems_on_gpu(const std::string& words,
                            void (*change_launch)(kernels::TensorWork&, int) = nullptr) {
  subject::FaultHooks hooks;
  hooks.wrap_backend = [change_launch](std::shared_ptr<backend::Backend> gpu) {
    return subject::with_changed_launches(std::move(gpu), {.launch = change_launch}, 0);
  };
  return test::Run(words + " backend=cuda steps=2", hooks).problems();
}

class SeparateArrays : public testing::Test {
 protected:
  static void separate(bool is_on) { setenv("OPTBENCH_SEPARATE_ARRAYS", is_on ? "1" : "0", 1); }
  void SetUp() override { separate(true); }
  void TearDown() override { separate(false); }
};

TEST_F(SeparateArrays, HonestKernelsStayWithinEachArray) {
  const std::string ragged = "checks=reference,resume checkpoint=state_dict model=1+37+3x87+0 ";
  for (const char* formats :
       {"view_offset=0,1 moment_dtype=fp32,bf16,fp8,8bit",
        "main_params_dtype=remainder,fp16 main_grads_dtype=bf16 rounding=stochastic",
        "fp8_param_gather=true fp8_recipe=delayed,mxfp8",
        "optimizer=muon,adafactor muon_num_ns_steps=1"})
    EXPECT_EQ(problems_on_gpu(ragged + formats), "");
}

TEST_F(SeparateArrays, OnlyMomentsAreZeroedAndNoArrayHasPadding) {
  const std::shared_ptr<backend::Backend> gpu = backend::make_cuda_backend();
  DeviceModel model(gpu);
  for (int tensor = 0; tensor < 2; ++tensor) model.add({1, 2, 3}, {1, 1, 1}, DType::bf16);
  for (const bool is_separate : {true, false}) {
    separate(is_separate);
    const optim::StateLayout layout = optim::lay_out_state(*gpu, model.parameters(), {{}}, {}, {});
    for (const int state : {kernels::kWeight, kernels::kFirstMoment, kernels::kFirstMoment + 1}) {
      const void* codes = layout.tensors.front().work.state[state].codes;
      std::array<uint32_t, 3> bits{};
      gpu->download(codes, sizeof bits, bits.data());
      EXPECT_THAT(bits, Each(state == kernels::kWeight ? UINT32_MAX : 0));
      EXPECT_EQ(stand_in::is_device_memory(codes, sizeof bits + 1), !is_separate);
    }
  }
}

using SeparateArraysDeathTest = SeparateArrays;

// Between packed tensors the extra element is padding, which nothing wrote: the stand-in's NaN then
// spoils the norm, but AddressSanitizer has nothing to report.
TEST_F(SeparateArraysDeathTest, AKernelThatOverrunsItsTensorIsSeen) {
  const std::string words = "checks=reference,grad_norm model=37+37 params_dtype=fp32";
  const auto overrun = [](kernels::TensorWork& work, int /*rank*/) { ++work.length; };
#if defined(OPTBENCH_UNDER_ASAN)
  EXPECT_DEATH(problems_on_gpu(words, overrun), "AddressSanitizer: heap-buffer-overflow");
#endif
  separate(false);
  EXPECT_THAT(problems_on_gpu(words, overrun), testing::HasSubstr("grad_norm"));
  EXPECT_EQ(problems_on_gpu(words), "");
}

TEST(DeviceMasters, ThoseOfBf16ParametersTakeNoDownload) {
  const std::shared_ptr<backend::Backend> gpu = backend::make_cuda_backend();
  std::vector<float> weights(101);
  std::iota(weights.begin(), weights.end(), -50.0F);
  DeviceModel model(gpu);
  model.add(weights, weights, DType::bf16, DType::fp32, 1);
  for (const MasterFormat master :
       {MasterFormat::fp32, MasterFormat::remainder, MasterFormat::kahan}) {
    take_copy_counts();
    const optim::Optimizer optimizer = model.optimizer({}, {.formats = {master}});
    EXPECT_EQ(take_copy_counts().downloaded_bytes, 0);
    EXPECT_EQ(state_of(optimizer, 0, Slot::master), weights);
  }
  EXPECT_TRUE(model.guards_intact());
}

TEST(MirrorWindows, EachTakesOnePinnedCopyEachWayHoweverSmallTheSlices) {
  constexpr size_t kWindow = 256;
  constexpr size_t kWindows = subject::kMostWindows + 20;
  const auto gpu = subject::with_host_mirrors(backend::make_cuda_backend(), kWindow);
  std::vector<uint64_t> words(kWindows * kWindow / sizeof(uint64_t));
  const Memory memory = gpu->allocate(kWindows * kWindow);
  auto* const device = reinterpret_cast<uint64_t*>(memory.get());
  take_copy_counts();
  for (uint64_t index = 0; index < words.size(); ++index)
    gpu->upload(&index, sizeof index, device + index);
  gpu->clear(device, 1);
  const stand_in::CopyCounts written = take_copy_counts();
  EXPECT_EQ(std::tuple(written.pinned, written.pageable, written.downloaded_bytes),
            std::tuple(kWindows, 0, 0));

  for (size_t index = 0; index < words.size(); ++index) {
    gpu->download(device + index, sizeof(uint64_t), &words[index]);
    ASSERT_EQ(words[index], index);
  }
  const stand_in::CopyCounts read = take_copy_counts();
  EXPECT_EQ(std::tuple(read.pinned, read.pageable, read.uploaded_bytes),
            std::tuple(kWindows, 0, 0));

  gpu->start_timing();
  gpu->download(device, sizeof(uint64_t), words.data());
  gpu->stop_timing();
  EXPECT_EQ(take_copy_counts().downloaded_bytes, sizeof(uint64_t));
}

// Each thread has a stripe of the memory, and so knows what it must hold. Stripes share windows.
TEST(MirrorWindows, AnyMixOfCopiesAndDeviceWorkActsAsPlainMemory) {
  constexpr size_t kStripe = 3001;
  constexpr size_t kThreads = 3;
  const std::shared_ptr<backend::Backend> device = backend::make_cuda_backend();
  // Small windows are evicted; large ones get many short runs between launches.
  for (const size_t window : {size_t{48}, size_t{4000}}) {
    const auto gpu = subject::with_host_mirrors(device, window);
    std::vector<uint8_t> expected(kThreads * kStripe, 0xFF);
    const Memory memory = gpu->allocate(expected.size());
    ThreadPool pool(kThreads);
    for (size_t round = 0; round < 12; ++round) {
      pool.for_each(kThreads, [&](size_t stripe, size_t /*thread*/) {
        std::minstd_rand random(1 + round * kThreads + stripe);
        for (int turn = 0; turn < 150; ++turn) {
          std::vector<uint8_t> bytes(random() % 70, static_cast<uint8_t>(random()));
          const size_t at = stripe * kStripe + random() % (kStripe - bytes.size() + 1);
          if (round % 2 == 0 && turn % 3 == 2) {
            gpu->download(memory.get() + at, bytes.size(), bytes.data());
            EXPECT_TRUE(std::equal(bytes.begin(), bytes.end(), expected.data() + at));
          } else {
            gpu->upload(bytes.data(), bytes.size(), memory.get() + at);
            std::ranges::copy(bytes, expected.data() + at);
          }
        }
      });
      gpu->clear(memory.get() + 500 * round, 100);
      std::fill_n(expected.data() + 500 * round, 100, 0);
      std::vector<uint8_t> held(expected.size());
      device->download(memory.get(), held.size(), held.data());
      ASSERT_EQ(held, expected) << round;
    }
  }
}

TEST(MirrorWindows, TheCopiesOfRanksDoNotGrowWithTheirTensors) {
  const auto copies = [](const std::string& model) {
    take_copy_counts();
    EXPECT_EQ(problems_on_gpu("checks=reference dp=2 use_distributed_optimizer=true "
                              "params_dtype=fp32 model=" +
                              model),
              "");
    const stand_in::CopyCounts counts = take_copy_counts();
    return counts.pinned + counts.pageable;
  };
  EXPECT_LT(copies("40*30"), 2 * copies("1200"));
}

TEST(DistributedOptimizerOnGpus, RefusesAMixWithCpuRanks) {
  comm::run_on_threads(2, [](const comm::Group& world) {
    const auto backend =
        world->rank() == 0 ? backend::make_cuda_backend() : backend::make_cpu_backend({1, ""});
    const comm::ProcessGroups groups = comm::make_process_groups(world, {.dp = 2});
    const std::vector<optim::Parameter> parameters{{.name = "weight", .shape = {3}}};
    EXPECT_THAT(
        refusal([&] { optim::DistributedOptimizer(backend, groups, parameters, {{}}, {}, {}); }),
        testing::HasSubstr("some ranks are on a GPU"));
  });
}

}  // namespace
}  // namespace optbench::test
