// The checks of a checkpoint that need its index, and of its values only which arrays are zero.
#pragma once

#include "lib/verify/checkpoint/tensor_survey.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

// The largest count of the optimizer's tensors, or of all; empty if none has one.
std::optional<int64_t> largest_count(const subject::CheckpointIndex& index,
                                     std::optional<size_t> optimizer = std::nullopt);

// Whether the array is state of the rule, and not a weight.
bool is_moment(const subject::SavedArray& array);
bool has_moments(const subject::SavedTensor& tensor);

// Adds the checks `state`, `counts` and `settings`.
void check_completeness(const subject::CheckpointIndex& index,
                        std::span<const TensorSurvey> surveys, JobFaults& faults,
                        Findings& findings);

}  // namespace optbench::verify
