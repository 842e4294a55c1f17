#include "lib/run/trace_case.h"

#include <fmt/format.h>

#include "lib/comm/patience.h"
#include "lib/core/host/ieee_mode.h"

namespace optbench::suite {

Case case_of(const subject::Trace& trace) {
  Case test;
  test.suite = "check";
  test.id = trace.place().string();
  test.steps = std::ssize(trace.files());
  return test;
}

CaseResult check_trace(const Case& test, const subject::Trace& trace,
                       const verify::TraceOptions& options, const std::string& flags,
                       ThreadPool& pool) {
  const IeeeMode ieee;
  const comm::Clock::time_point start = comm::Clock::now();
  CaseResult result;
  result.test = &test;
  result.recorded = &trace;
  result.repro =
      fmt::format("optbench check {}{}",
                  shell_word(test.id.starts_with('-') ? "./" + test.id : test.id), flags);
  result.tested = {trace.producer.empty() ? "an unnamed optimizer" : trace.producer, "trace",
                   "unknown", "unknown", trace.world_size > 1 ? "recorded" : "none"};
  try {
    verify::Findings& findings = result.findings = verify::verify_trace(trace, pool, options);
    for (const verify::CheckResult& check : findings.checks) {
      if (check.status == Status::skip && check.name == "step" &&
          !findings.no_verdict.starts_with("the recorder"))
        findings.no_verdict =
            "step not checked: " +
            (trace.files().empty() ? "the job ended before a step was recorded" : check.reason);
    }
    status_from_checks(result);
    if (const std::string missing = trace.missing_ranks();
        !missing.empty() && result.status == Status::fail) {
      result.findings.warnings.push_back(missing);
    } else if (!missing.empty()) {
      result.status = Status::error;
      result.reason = missing;
    }
  } catch (const std::exception& error) {
    result.reason = error.what();
  }
  result.seconds = comm::Seconds(comm::Clock::now() - start).count();
  return result;
}

}  // namespace optbench::suite
