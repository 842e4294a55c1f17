#pragma once

#include "lib/run/case_judging.h"
#include "lib/run/case_result.h"
#include "lib/run/run_options.h"

namespace optbench::suite {

// A case with no ranks: the plain optimizer, on the logical gradient. It sets the result's
// findings, and leaves its status to settle_verdict.
void run_one_rank_case(const Case& test, const RunOptions& options,
                       const ProgressListener& progress, CaseResult& result);

}  // namespace optbench::suite
