#include "lib/report/gate/speed_verdict.h"

#include <fmt/format.h>

#include "lib/bench/slowdown.h"
#include "lib/report/terminal/timing_text.h"

namespace optbench::report {
namespace {

// Beyond what a neighbour or the clock explains, so the name of the processor hides a difference.
constexpr double kMostCalibrationChange = 2.5;

std::string unlike_calibrations(const bench::Timing& old, const bench::Timing& now) {
  if (!old.roofline_fraction() || !now.roofline_fraction() || old.calibration == 0)
    return "a run has no calibration";
  if (old.calibration != now.calibration) return "the runs have different calibration kernels";
  if (old.threads != now.threads)
    return fmt::format("it had {} threads, and the baseline {}", now.threads, old.threads);
  if (old.processor != now.processor)
    return fmt::format("its host was {}, and the baseline's {}", now.processor, old.processor);
  if (old.flushes_caches != now.flushes_caches) return "only one run flushed the caches";
  const auto median_of = [](const bench::Timing& timing, double bench::Sample::*field) {
    std::vector<double> values;
    for (const bench::Sample& sample : timing.samples) values.push_back(sample.*field);
    return bench::spread_of(values).median;
  };
  for (const auto field : {&bench::Sample::roofline_seconds, &bench::Sample::arithmetic_seconds}) {
    const double before = median_of(old, field);
    const double after = median_of(now, field);
    if (std::max(before, after) > kMostCalibrationChange * std::min(before, after))
      return "the machine's own speed is too far from the baseline's";
  }
  return "";
}

}  // namespace

std::string unlike_devices(const run::CaseResult& old, const run::CaseResult& now) {
  const auto words = [](const run::CaseResult& result) {
    if (!result.tested) return std::string("an unknown device");
    const subject::SubjectDescription& tested = *result.tested;
    return fmt::format("{} ({}, {}){}", tested.backend, tested.device, tested.isa,
                       tested.communicator == "none" ? "" : " over " + tested.communicator);
  };
  return old.tested && words(old) == words(now)
             ? ""
             : fmt::format("it ran on {}, and the baseline on {}", words(now), words(old));
}

SpeedVerdict judge_speed(const run::CaseResult& old, const run::CaseResult& now,
                         double max_slowdown, int64_t cases) {
  if (!now.timing)
    return {Verdict::inconclusive, "the baseline has its time, and the new run does not"};
  const bench::Timing& before = old.timing.value();
  std::string unlike = unlike_devices(old, now);
  if (unlike.empty()) unlike = unlike_calibrations(before, *now.timing);
  if (!unlike.empty()) return {Verdict::inconclusive, "the times cannot be compared: " + unlike};
  const std::optional<bench::Slowdown> slowdown = bench::slowdown_of(before, *now.timing, cases);
  if (!slowdown)
    return {Verdict::inconclusive,
            "too few samples are left that were not throttled; take more --rounds"};
  const std::string figures = fmt::format(
      "{} became {}; allowing for the machine's own speed that is {:+.1f}% (from {:+.1f}% to "
      "{:+.1f}%)",
      duration_text(before.seconds().median), duration_text(now.timing->seconds().median),
      100 * slowdown->estimate, 100 * slowdown->at_least, 100 * slowdown->at_most);
  if (slowdown->at_least > max_slowdown)
    return {Verdict::regression,
            fmt::format("its step is slower by more than {:g}%: {}", 100 * max_slowdown, figures)};
  if (slowdown->at_most <= max_slowdown) return {Verdict::note, figures};
  return {
      Verdict::inconclusive,
      fmt::format(
          "too noisy to rule out a slowdown of {:g}%: {}; take more --rounds, or a quieter machine",
          100 * max_slowdown, figures)};
}

}  // namespace optbench::report
