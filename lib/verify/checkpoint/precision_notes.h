// What a checkpoint shows of its precision. None of it is a fault, since a job may mean it.
#pragma once

#include "lib/verify/checkpoint/health.h"
#include "lib/verify/checkpoint/tensor_survey.h"

namespace optbench::verify {

// The figures of each tensor that has moments. What stands out of them is added to the warnings.
std::vector<TensorHealth> describe_precision(const subject::CheckpointIndex& index,
                                             std::span<const TensorSurvey> surveys,
                                             Findings& findings);

}  // namespace optbench::verify
