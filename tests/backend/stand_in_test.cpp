// The CUDA back end on the host stand-in: the order of its calls, and that the stand-in catches the
// faults that it is there to catch.
#include <cuda_runtime.h>
#include <gmock/gmock.h>

#include "kernels/cuda/conversions.cuh"
#include "kernels/cuda/draws.cuh"
#include "kernels/cuda/grid.cuh"
#include "lib/backend/cuda_backend.h"
#include "lib/bench/traffic.h"
#include "lib/run/timing/bench_runner.h"
#include "tests/backend/targets.h"
#include "tests/support/device_model.h"
#include "tests/support/format_table.h"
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
  // Each piece of work takes the stand-in 1 ms: the norm has 4, the update 1, and the copies 3. A
  // later step does not copy the gradients' addresses again.
  for (const double seconds : {8e-3, 7e-3}) {
    const subject::StepTimes times = subject::time_on(*gpu, [&] { optimizer.queue_step(); });
    EXPECT_DOUBLE_EQ(times.seconds, seconds);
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
  // Two copies of arguments and results, the decision and the update, against one copy.
  EXPECT_DOUBLE_EQ(result.timing->seconds().median, 4e-3);
  EXPECT_DOUBLE_EQ(result.timing->roofline_fraction().value().median, 0.25);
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

TEST(CudaBackend, MovesTheBytesThatTheRooflineCountsInWholeSectors) {
  for (const char* formats :
       {"params_dtype=fp32", "main_params_dtype=remainder moment_dtype=bf16",
        "params_dtype=fp16 main_params_dtype=none", "moment_dtype=8bit", "moment_dtype=fp8",
        "exp_avg_dtype=fp16 main_params_dtype=kahan", "main_params_dtype=fp16 amsgrad=true",
        "fp8_param_gather=true fp8_recipe=tensorwise",
        "fp8_param_gather=true fp8_recipe=tensorwise main_params_dtype=fp16"}) {
    const std::string words =
        std::string("model=16x128 main_grads_dtype=bf16 checks=reference checkpoint=none ") +
        formats;
    run::RunOptions options;
    options.make_backend = [](const suite::CaseConfig&) { return backend::make_cuda_backend(); };
    const auto bytes_of = [&](const char* steps) {
      return stand_in::sector_bytes_of(
          [&] { EXPECT_EQ(test::Run(words + steps, options).problems(), ""); });
    };
    bench::Traffic traffic;
    suite::CaseConfig config = select(words).cases.at(0).config;
    if (words.find("fp8_param") != std::string::npos) config.precision.param = DType::fp8;
    traffic.add_tensor(config.usual_storage(), 2048, true, true);
    EXPECT_EQ(bytes_of(" steps=2") - bytes_of(" steps=1"), traffic.bytes()) << formats;
  }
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

TEST(CudaKernels, RoundToFp8StochasticallyAsTheCodecDoes) {
  std::vector<float> points = FormatTable(DType::fp8).boundaries();
  points.push_back(kernels::float_of(0x7FFFFFFF));
  for (const float point : points) {
    for (const uint32_t draw : {0U, 1U, 0x7FFFU, 0x8000U, 0x8001U, 0xFFFEU, 0xFFFFU}) {
      ASSERT_EQ(kernels::Fp8::nearest(kernels::cuda::round_to_fp8_grid(point, draw)),
                kernels::Fp8::stochastic(point, draw))
          << point << " " << draw;
    }
  }
}

TEST(CudaKernels, LocateAChunksElementsAsTheIndexMapDoes) {
  for (const int64_t run : {1, 3, 4, 12, 1000, 1023, 1024, 1025, 1500, 4096}) {
    for (const int64_t first : {int64_t{0}, run - 1, int64_t{1020}, int64_t{1} << 34}) {
      const kernels::IndexMap map{3 * run, run, run, first};
      const kernels::cuda::ChunkMap chunk(map, kernels::cuda::kChunkLength);
      bool keeps_groups = true;
      for (uint32_t offset = 0; offset < kernels::cuda::kChunkLength; ++offset) {
        const int64_t index = locate(map, kernels::cuda::kChunkLength + offset).index;
        ASSERT_EQ(chunk.index_of(offset), index) << run << " " << first;
        keeps_groups = keeps_groups && index % 4 == offset % 4 &&
                       index - offset % 4 == chunk.index_of(offset / 4 * 4);
      }
      EXPECT_TRUE(keeps_groups || !chunk.keeps_groups()) << run << " " << first;
    }
  }
  EXPECT_TRUE(kernels::cuda::ChunkMap({}, 0).keeps_groups());
  EXPECT_TRUE(kernels::cuda::ChunkMap({768, 384, 384, 64}, 0).keeps_groups());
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

TEST(StandIn, CountsASectorForEachInstructionThatFillsOnlyHalfOfIt) {
  alignas(32) static std::array<uint4, 128> quads;
  const auto bytes_of = [](void (*kernel)()) {
    return stand_in::sector_bytes_of([&] { run_one_block(kernel); });
  };
  EXPECT_EQ(bytes_of([] {
              for (const size_t i : {0, 1}) __stwb(&quads.at(64 * i + threadIdx.x), {});
            }),
            sizeof quads);
  EXPECT_EQ(bytes_of([] {
              for (const size_t i : {0, 1}) __stwb(&quads.at(i + size_t{2} * threadIdx.x), {});
            }),
            2 * sizeof quads);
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
