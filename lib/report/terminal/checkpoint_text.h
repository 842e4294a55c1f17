// The terminal's lines for `check` and `diff` of checkpoints.
#pragma once

#include "lib/run/case_result.h"
#include "lib/verify/checkpoint/checkpoint_diff.h"

namespace optbench::report {

std::string checkpoint_text(size_t number, const run::CaseResult& result, bool colour);

std::string checkpoint_diff_text(const verify::CheckpointDifference& difference);

}  // namespace optbench::report
