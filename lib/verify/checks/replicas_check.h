// `replicas`: after every step, ranks that hold the same values hold the same bits, and all ranks
// report the step alike.
#pragma once

#include "lib/subject/holdings.h"
#include "lib/verify/mismatches.h"

namespace optbench::verify {

// Collective. Each rank compares what it holds with the rank before it that holds the same: whole
// parameter shards, and the state and, with a header that has them, the gradients of pieces.
void compare_replicas(const RunLayout& layout, const subject::Holdings& holdings,
                      const subject::RankSubject& subject, const StepHeader& header,
                      bool with_gradients, Mismatches& mismatches);

}  // namespace optbench::verify
