// A GPU step against a device-to-device copy of as many bytes, in turns, timed with events.
#include <benchmark/benchmark.h>

#include <iostream>

#include "benchmarks/step_cases.h"
#include "lib/backend/cuda_backend.h"
#include "lib/backend/cuda_calls.h"

namespace optbench::benchmarks {
namespace {

using backend::check_cuda;

constexpr int kRounds = 101;

class Event {
 public:
  Event() { check_cuda(cudaEventCreate(&event_), "create an event"); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  void record() { check_cuda(cudaEventRecord(event_, nullptr), "record an event"); }

  double seconds_since(const Event& start) const {
    float milliseconds = 0;
    check_cuda(cudaEventSynchronize(event_), "wait for an event");
    check_cuda(cudaEventElapsedTime(&milliseconds, start.event_, event_), "read an event");
    return milliseconds / 1e3;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

void time_step(benchmark::State& state) {
  const StepCase& step = step_cases().at(static_cast<size_t>(state.range(0)));
  state.SetLabel(step.name);
  const std::shared_ptr<backend::Backend> gpu = backend::make_cuda_backend();
  Gpt2Step model(gpu, step);
  const double traffic = bytes_per_element(step) * static_cast<double>(model.elements());
  const auto half = static_cast<size_t>(traffic / 2);
  const Memory from = gpu->allocate(half);
  const Memory to = gpu->allocate(half);
  const auto copy = [&] {
    check_cuda(cudaMemcpyAsync(to.get(), from.get(), half, cudaMemcpyDeviceToDevice, nullptr),
               "copy memory");
  };
  Event start;
  Event copied;
  Event stepped;
  measure_rounds(state, traffic, 1, [&] {
    copy();  // keeps the GPU busy while the rest is queued, so that no launch latency is timed
    start.record();
    copy();
    copied.record();
    model.optimizer().queue_step();
    stepped.record();
    return Round{stepped.seconds_since(copied), copied.seconds_since(start)};
  });
}

BENCHMARK(time_step)
    ->DenseRange(0, static_cast<int64_t>(step_cases().size()) - 1)
    ->Iterations(kRounds)
    ->UseManualTime()
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace optbench::benchmarks

int main(int argc, char** argv) {
  using namespace optbench;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  try {
    benchmark::AddCustomContext("gpu", backend::make_cuda_backend()->describe().device);
    return benchmark::RunSpecifiedBenchmarks() > 0 ? 0 : 2;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 3;
  }
}
