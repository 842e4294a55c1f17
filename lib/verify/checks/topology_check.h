#pragma once

#include <memory>

#include "lib/verify/check.h"
#include "lib/verify/mismatches.h"

namespace optbench::verify {

// The reduced gradient is the one-rank run's, bit for bit or within its summation bound. So are the
// norm and all state: `state` shows that each step is the reference's, at the logical elements.
std::unique_ptr<Check> make_topology_check(const RunLayout& layout, const Mismatches& state);

}  // namespace optbench::verify
