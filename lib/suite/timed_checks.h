#pragma once

#include "lib/suite/case.h"

namespace optbench::suite {

// Marks a case as one of `bench`. Where they are left to it, it gets just the checks and the steps
// that tell a right kernel from a wrong one. Checks that were asked for are added to those.
void prepare_for_timing(Case& test);

// Whether its weights or gradients are meant to overflow.
bool has_edge_values(const CaseConfig& config);

}  // namespace optbench::suite
