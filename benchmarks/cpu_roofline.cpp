// A CPU step against a loop that moves the same streams and computes almost nothing. Memory
// bandwidth drifts, so the two take turns and the figure is the median of their ratios.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>

#include "benchmarks/step_cases.h"
#include "lib/backend/cpu_backend.h"
#include "lib/core/host.h"
#include "lib/core/thread_pool.h"
#include "lib/core/vectorised.h"

namespace optbench::benchmarks {
namespace {

constexpr int kRounds = 41;

OPTBENCH_VECTORISED void touch(const float* __restrict g, float* __restrict p, float* __restrict m,
                               float* __restrict v, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    p[i] += g[i];
    m[i] += g[i];
    v[i] += g[i];
  }
}

// Reads four fp32 arrays and writes three of them back, as an all-fp32 step must.
class Roofline {
 public:
  static constexpr double kBytesPerElement = 28;

  explicit Roofline(int64_t elements) : elements_(elements), pool_(usable_cores()) {
    for (FloatArray& array : arrays_) {
      array = FloatArray(elements);
      std::fill_n(array.span(0, 0).data(), elements, 1.0F);
    }
  }

  void run() {
    constexpr int64_t kPiece = 1 << 20;
    pool_.for_each(static_cast<size_t>(ceil_div(elements_, kPiece)), [&](size_t piece,
                                                                         size_t /*thread*/) {
      const int64_t begin = static_cast<int64_t>(piece) * kPiece;
      const auto at = [&](size_t array) { return arrays_.at(array).span(begin, 0).data(); };
      touch(at(0), at(1), at(2), at(3), static_cast<size_t>(std::min(kPiece, elements_ - begin)));
    });
  }

 private:
  int64_t elements_;
  ThreadPool pool_;
  std::array<FloatArray, 4> arrays_;
};

template <class Action>
double seconds_of(Action action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void time_step(benchmark::State& state) {
  const StepCase& step = step_cases().at(static_cast<size_t>(state.range(0)));
  state.SetLabel(step.name);
  Gpt2Step model(backend::make_cpu_backend(), step);
  Roofline roofline(model.elements());
  const double traffic_share = bytes_per_element(step) / Roofline::kBytesPerElement;
  measure_rounds(state, Roofline::kBytesPerElement * static_cast<double>(model.elements()),
                 traffic_share, [&] {
                   const double limit = seconds_of([&] { roofline.run(); });
                   return Round{seconds_of([&] { model.optimizer().step(); }), limit};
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
  benchmark::AddCustomContext("processor", processor_name());
  benchmark::AddCustomContext("isa", backend::cpu_isas().front());
  benchmark::AddCustomContext("threads", std::to_string(usable_cores()));
  return benchmark::RunSpecifiedBenchmarks() > 0 ? 0 : 2;
}
