// Checks cases, and times those that are right.
#pragma once

#include "lib/run/runner.h"

namespace optbench::run {

// As run_cases, but the sink hears of a suite's cases only once all of them are timed. A case that
// passes always has a timing. With 0 rounds, their number is chosen as they run.
std::vector<CaseResult> bench_cases(const std::vector<Case>& cases, const RunOptions& options,
                                    int rounds, ResultSink& sink);

}  // namespace optbench::run
