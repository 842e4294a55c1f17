#pragma once

#include "lib/report/gate/comparison.h"

namespace optbench::report {

// How the machines of two results differ, in words; empty if they do not.
std::string unlike_devices(const run::CaseResult& old, const run::CaseResult& now);

struct SpeedVerdict {
  Verdict verdict;  // `note` means that the slowdown is shown to be within the limit
  std::string text;
};

// `old` must have a timing. `cases` is the number of timed cases in the baseline.
SpeedVerdict judge_speed(const run::CaseResult& old, const run::CaseResult& now,
                         double max_slowdown, int64_t cases);

}  // namespace optbench::report
