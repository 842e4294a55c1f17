#pragma once

#include "lib/run/case_judging.h"
#include "lib/run/case_result.h"
#include "lib/run/run_options.h"

namespace optbench::suite {

// One rank's part in a case with ranks; `world` has CaseConfig::ranks() of them. Each gets the same
// findings, and rank 0 the digest; the status is left to settle_verdict. If the case cannot start
// here, it gives false on all ranks, and the result has the reason. If it throws, the world must be
// aborted.
bool run_rank_of_case(const Case& test, const RunOptions& options, const comm::Group& world,
                      const ProgressListener& progress, CaseResult& result);

}  // namespace optbench::suite
