// How far AdamW can move a weight between two steps of one run.
#pragma once

#include "lib/verify/checkpoint/pairing.h"

namespace optbench::verify {

// `comparisons` has one entry for each of the pairing's arrays, whose first are the earlier ones.
void check_later_weights(const subject::CheckpointIndex& earlier,
                         const subject::CheckpointIndex& later, const Pairing& pairing,
                         std::span<const ArrayComparison> comparisons, CheckpointDifference& found);

}  // namespace optbench::verify
