// `replicas`: after every step, ranks that hold the same values hold the same bits, and all ranks
// report the step alike.
#pragma once

#include "lib/subject/holdings.h"
#include "lib/verify/mismatches.h"

namespace optbench::verify {

// All ranks must call this. Each compares its parameter shards, its pieces of the state and, if
// `with_gradients`, its gradients with the copy on the nearest lower rank that holds the same.
void compare_replicas(const RunLayout& layout, const subject::Holdings& holdings,
                      const subject::RankSubject& subject, const StepHeader& header,
                      bool with_gradients, Mismatches& mismatches);

}  // namespace optbench::verify
