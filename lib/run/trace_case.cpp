#include "lib/run/trace_case.h"

#include <fmt/format.h>

#include "lib/comm/timeout_budget.h"
#include "lib/run/judge.h"

namespace optbench::run {

Case case_of(const subject::Trace& trace) {
  Case test;
  test.suite = "check";
  test.id = trace.name;
  test.steps = std::ssize(trace.files());
  return test;
}

std::string check_command(const std::string& place, const std::string& flags) {
  return fmt::format("optbench check {}{}",
                     suite::shell_word(place.starts_with('-') ? "./" + place : place), flags);
}

CaseResult check_trace(const Case& test, const subject::Trace& trace,
                       const verify::TraceOptions& options, const std::string& flags,
                       ThreadPool& pool) {
  const comm::Clock::time_point start = comm::Clock::now();
  CaseResult result;
  result.test = &test;
  result.recorded = &trace;
  result.repro = check_command(trace.place().string(), flags);
  result.tested = {trace.producer.empty() ? "an unnamed optimizer" : trace.producer, "trace",
                   "unknown", "unknown", trace.world_size > 1 ? "recorded" : "none"};
  try {
    verify::RecordedJob job(trace, pool, options);
    judge(job, result);
  } catch (const std::exception& error) {
    result.reason = error.what();
  }
  result.seconds = comm::Seconds(comm::Clock::now() - start).count();
  return result;
}

}  // namespace optbench::run
