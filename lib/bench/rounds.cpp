#include "lib/bench/rounds.h"

#include <benchmark/benchmark.h>

#include <exception>
#include <sstream>

#include "lib/core/errors.h"

namespace optbench::bench {
namespace {

using subject::kPhases;
using Run = benchmark::BenchmarkReporter::Run;

class Collector final : public benchmark::BenchmarkReporter {
 public:
  explicit Collector(std::vector<subject::StepTimes>& turns) : turns_(turns) {}

  bool ReportContext(const Context& /*context*/) override { return true; }

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      subject::StepTimes& turn = turns_.at(std::stoul(run.run_name.function_name));
      turn.seconds = run.real_accumulated_time;
      for (const auto& [name, counter] : run.counters) turn.add(name, counter.value);
      ++count_;
    }
  }

  size_t count() const { return count_; }

 private:
  std::vector<subject::StepTimes>& turns_;
  size_t count_ = 0;
};

void take_turn(const Contender& contender, benchmark::State& state, std::exception_ptr& failure) {
  while (state.KeepRunning()) {
    subject::StepTimes times;
    try {
      if (!failure) times = contender();
    } catch (...) {
      failure = std::current_exception();
    }
    state.SetIterationTime(times.seconds);
    for (size_t phase = 0; phase < kPhases.size(); ++phase)
      state.counters[std::string(kPhases.at(phase))] = times.phases.at(phase);
  }
}

}  // namespace

std::vector<subject::StepTimes> run_round(const std::vector<Contender>& contenders, int64_t round) {
  std::vector<subject::StepTimes> turns(contenders.size());
  std::exception_ptr failure;
  for (size_t turn = 0; turn < contenders.size(); ++turn) {
    const size_t index = round % 2 == 0 ? turn : contenders.size() - 1 - turn;
    const auto body = [&, index](benchmark::State& state) {
      take_turn(contenders[index], state, failure);
    };
    // The analyzer does not see that the registry owns the turn, and reports inside the header.
#ifndef __clang_analyzer__
    benchmark::RegisterBenchmark(std::to_string(index).c_str(), body)
        ->UseManualTime()
        ->Iterations(1)
        ->Repetitions(1);
#endif
  }
  Collector collector(turns);
  benchmark::RunSpecifiedBenchmarks(&collector, std::string("."));
  benchmark::ClearRegisteredBenchmarks();
  if (failure) std::rethrow_exception(failure);
  if (collector.count() != contenders.size())
    throw ResourceError("Google Benchmark skipped a turn; unset its BENCHMARK_* variables");
  return turns;
}

std::string google_benchmark_json(const std::vector<NamedTiming>& cases, bool medians) {
  std::ostringstream text;
  benchmark::JSONReporter reporter;
  reporter.SetOutputStream(&text);
  reporter.ReportContext({});
  int64_t family = 0;
  for (const auto& [name, timing] : cases) {
    std::vector<Run> runs(medians ? 1 : timing->samples.size());
    for (size_t index = 0; index < runs.size(); ++index) {
      const double seconds =
          medians ? timing->seconds().median : timing->samples[index].step.seconds;
      Run& run = runs[index];
      run.run_name.function_name = name;
      run.family_index = family;
      run.per_family_instance_index = 0;
      run.repetitions = std::ssize(runs);
      run.repetition_index = static_cast<int64_t>(index);
      run.iterations = 1;
      run.time_unit = benchmark::kMillisecond;
      run.real_accumulated_time = run.cpu_accumulated_time = seconds;
      run.counters["items_per_second"] = static_cast<double>(timing->elements) / seconds;
      run.counters["bytes_per_second"] = timing->bytes_moved / seconds;
    }
    reporter.ReportRuns(runs);
    ++family;
  }
  reporter.Finalize();
  return text.str();
}

}  // namespace optbench::bench
