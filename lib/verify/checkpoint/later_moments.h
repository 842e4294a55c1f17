// What must hold of the moments between two steps of one run, whatever the gradients between them
// were.
#pragma once

#include "lib/verify/checkpoint/pairing.h"

namespace optbench::verify {

// The pairing's first tensors are the earlier checkpoint's. `steps` is how far the run has gone on.
void check_later_moments(subject::Checkpoint& earlier, subject::Checkpoint& later,
                         const Pairing& pairing, int64_t steps, ThreadPool& pool,
                         CheckpointDifference& found);

}  // namespace optbench::verify
