#include <fmt/format.h>

#include "lib/bench/rounds.h"
#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/run/timing/bench_runner.h"
#include "tools/optbench/session.h"

namespace optbench::cli {
namespace {

int rounds_of(const std::string& text) {
  constexpr uint64_t kFewest = 3;  // for quartiles to mean anything
  constexpr uint64_t kMost = 100'000;
  if (lowercase(text) == "auto") return 0;
  const uint64_t rounds = parse_unsigned(text).value_or(0);
  if (rounds < kFewest || rounds > kMost)
    throw InputError(fmt::format("--rounds: {} is not auto, or a count from {} to {}", quote(text),
                                 kFewest, with_commas(kMost)));
  return static_cast<int>(rounds);
}

}  // namespace

run::ExitStatus bench(const BenchArguments& arguments) {
  const int rounds = rounds_of(arguments.rounds);
  RunArguments run = arguments.run;
  run.request.is_timed = true;
  Session session{[&](const auto& cases, const auto& options, run::ResultSink& sink) {
                    return run::bench_cases(cases, options, rounds, sink);
                  },
                  fmt::format("bench {}", rounds)};
  const auto render = [&](const report::SavedReport& saved) {
    std::vector<bench::NamedTiming> timed;
    for (const run::CaseResult& result : saved.results()) {
      if (result.timing) timed.push_back({printable(result.test->id), &*result.timing});
    }
    return bench::google_benchmark_json(timed, arguments.benchmark_medians);
  };
  session.add_outputs = [&](Outputs& outputs) {
    if (arguments.benchmark_json)
      outputs.add("--benchmark-json", *arguments.benchmark_json, render);
  };
  return hold_session(run, session);
}

}  // namespace optbench::cli
