// What the report of `check` and the result of `diff` say of checkpoints.
#pragma once

#include "lib/report/document.h"
#include "lib/verify/checkpoint/checkpoint_diff.h"
#include "lib/verify/checkpoint/health.h"

namespace optbench::report {

// A case's `config`, and its `saved_tensors`.
Document checkpoint_json(const verify::CheckpointHealth& health);
Document saved_tensors_json(const verify::CheckpointHealth& health);

Document checkpoint_diff_json(const subject::CheckpointIndex& first,
                              const subject::CheckpointIndex& second,
                              const verify::CheckpointDifference& difference);

}  // namespace optbench::report
