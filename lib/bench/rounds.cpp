#include "lib/bench/rounds.h"

#include <benchmark/benchmark.h>

#include <sstream>

namespace optbench::bench {

std::vector<subject::StepTimes> run_round(const std::vector<Contender>& contenders, int64_t round) {
  std::vector<subject::StepTimes> turns(contenders.size());
  for (size_t turn = 0; turn < contenders.size(); ++turn) {
    const size_t index = round % 2 == 0 ? turn : contenders.size() - 1 - turn;
    turns[index] = contenders[index]();
  }
  return turns;
}

std::string google_benchmark_json(const std::vector<NamedTiming>& cases, bool medians) {
  using Run = benchmark::BenchmarkReporter::Run;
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
