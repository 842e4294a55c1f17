// The CUDA back end on the host stand-in: the order of its calls, and that the stand-in catches the
// faults that it is there to catch.
#include <cuda_runtime.h>
#include <gmock/gmock.h>

#include "kernels/cuda/grid.cuh"
#include "lib/backend/cuda_backend.h"
#include "lib/run/timing/bench_runner.h"
#include "tests/backend/targets.h"
#include "tests/support/device_model.h"
#include "tests/support/refusal.h"
#include "tests/support/run_case.h"

namespace optbench::test {

std::vector<Target> targets() {
  return {{"stand_in", [] { return backend::make_cuda_backend(); }}};
}

namespace {

using stand_in::call_log;
using testing::ElementsAre;
using testing::HasSubstr;

DeviceModel small_tensors(int count) {
  DeviceModel model(backend::make_cuda_backend());
  for (int i = 0; i < count; ++i) model.add({1, 2, 3}, {1, 1, 1}, DType::bf16);
  return model;
}

TEST(CudaBackend, QueuesAStepOfManyTensorsAsOneUpdateWithoutWaiting) {
  const DeviceModel model = small_tensors(50);
  optim::Optimizer optimizer = model.optimizer({}, {.step = {.max_grad_norm = 1}});
  call_log().clear();
  optimizer.queue_step([](double) { return 0; });
  EXPECT_THAT(call_log(),
              ElementsAre("optbench closure", "end", "optbench step", "optbench norm", "launch",
                          "launch", "launch", "end", "optbench update", "launch", "end", "end"));
  EXPECT_EQ(optimizer.last_step().grad_norm, std::sqrt(150.0F));
}

TEST(CudaBackend, TimesAStepAndItsPhasesWithEventsOnTheStream) {
  const std::shared_ptr<backend::Backend> gpu = backend::make_cuda_backend();
  DeviceModel model(gpu);
  model.add({1, 2, 3}, {1, 1, 1});
  optim::Optimizer optimizer = model.optimizer({}, {.step = {.max_grad_norm = 1}});
  for (int repeat = 0; repeat < 2; ++repeat) {
    // Each piece of work takes the stand-in 1 ms: the norm has 4, the update 1, and the copies 3.
    const subject::StepTimes times = subject::time_on(*gpu, [&] { optimizer.queue_step(); });
    EXPECT_DOUBLE_EQ(times.seconds, 8e-3);
    EXPECT_THAT(times.phases, ElementsAre(0, 0, 0, 4e-3, 0, 1e-3, 0, 0));
  }
}

TEST(CudaBackend, IsBenchedAgainstACopy) {
  run::RunOptions options;
  options.make_backend = [](const suite::CaseConfig&) { return backend::make_cuda_backend(); };
  suite::Request request = request_of("model=300 clip_grad=0 backend=cuda");
  request.is_timed = true;
  const suite::Selection selection = suite::select_cases(request);
  run::ResultSink silent;
  const run::CaseResult result = run::bench_cases(selection.cases, options, 1, silent).at(0);
  ASSERT_TRUE(result.timing) << result.reason;
  // Three copies of arguments and results, the decision and the update, against one copy.
  EXPECT_DOUBLE_EQ(result.timing->seconds().median, 5e-3);
  EXPECT_DOUBLE_EQ(result.timing->roofline_fraction().value().median, 0.2);
}

TEST(CudaBackend, TakesASecondPassOnlyForPerTensorScales) {
  const DeviceModel model = small_tensors(2);
  const auto launches = [&](int block) {
    optim::Optimizer optimizer = model.optimizer(
        {},
        {.formats = {.exp_avg = DType::fp8, .block = block}, .step = {.skip_non_finite = false}});
    call_log().clear();
    optimizer.step();
    return std::count(call_log().begin(), call_log().end(), "launch");
  };
  EXPECT_EQ(launches(kPerTensor), launches(128) + 1);
}

TEST(CudaBackend, TheHarnessWaitsAFewTimesForEachStepHoweverManyTheTensors) {
  run::RunOptions options;
  options.make_backend = [](const suite::CaseConfig&) { return backend::make_cuda_backend(); };
  call_log().clear();
  EXPECT_EQ(test::Run("model=100*30 steps=4 checkpoint=none", options).problems(), "");
  EXPECT_LT(std::count(call_log().begin(), call_log().end(), "wait"), 60);
}

TEST(CudaBackend, NamesWhatFailed) {
  EXPECT_THAT(
      refusal<ResourceError>([] { backend::make_cuda_backend()->allocate(size_t{2} << 30); }),
      HasSubstr("allocate 2.0 GiB: out of memory"));
  EXPECT_THAT(refusal<ResourceError>([] { backend::make_cuda_backend({.device = 3}); }),
              HasSubstr("no device 3"));
}

TEST(CudaBackend, RefusesAStepUnderGraphCaptureBeforeItQueuesOrWaits) {
  std::array<char, 2> handles{};
  auto* const captured = reinterpret_cast<cudaStream_t>(handles.data());
  // The default stream is drawn into the capture too.
  for (void* stream : {static_cast<void*>(captured), static_cast<void*>(nullptr)}) {
    DeviceModel model(backend::make_cuda_backend({.stream = stream}));
    model.add({1, 2, 3}, {1, 1, 1});
    optim::Optimizer optimizer = model.optimizer({}, {.step = {.max_grad_norm = 1}});
    optimizer.queue_step();
    call_log().clear();
    stand_in::captured_stream() = captured;
    EXPECT_THAT(refusal([&] { optimizer.queue_step(); }), HasSubstr("CUDA graph"));
    EXPECT_THAT(refusal([&] { optimizer.step([](double) { return 0; }); }),
                HasSubstr("CUDA graph"));
    stand_in::captured_stream() = nullptr;
    EXPECT_THAT(call_log(), ElementsAre("optbench step", "end"));
    optimizer.step();
    EXPECT_EQ(optimizer.applied_steps(), 2);
  }

  DeviceModel model(backend::make_cuda_backend({.stream = &handles[1]}));
  model.add({1, 2, 3}, {1, 1, 1});
  stand_in::captured_stream() = captured;
  EXPECT_NO_THROW(model.optimizer({}, {}).step());
  stand_in::captured_stream() = nullptr;
}

void run_one_block(void (*kernel)()) {
  kernels::cuda::launch(kernel, 1, 64, nullptr);
  cudaStreamSynchronize(nullptr);
}

TEST(StandInDeathTest, CatchesABarrierOrShuffleThatSomeThreadsMiss) {
  EXPECT_DEATH(run_one_block([] {
                 if (threadIdx.x < 63) __syncthreads();
               }),
               "never reach");
  EXPECT_DEATH(run_one_block([] {
                 if (threadIdx.x > 0) kernels::cuda::sum_over_warp(1);
               }),
               "never reach");
}

TEST(StandIn, PoisonsFreshMemoryAndDefersCopies) {
  void* device = nullptr;
  ASSERT_EQ(cudaMalloc(&device, sizeof(float)), cudaSuccess);
  float value = 0;
  EXPECT_EQ(cudaMemcpyAsync(&value, device, sizeof value + 1, cudaMemcpyDeviceToHost, nullptr),
            cudaErrorInvalidValue);
  ASSERT_EQ(cudaMemcpyAsync(&value, device, sizeof value, cudaMemcpyDeviceToHost, nullptr),
            cudaSuccess);
  EXPECT_EQ(value, 0);
  cudaStreamSynchronize(nullptr);
  EXPECT_TRUE(std::isnan(value));
#if defined(OPTBENCH_UNDER_ASAN)
  EXPECT_DEATH(*static_cast<volatile char*>(device) = 0, "AddressSanitizer");
#endif
  cudaFree(device);
}

}  // namespace
}  // namespace optbench::test
