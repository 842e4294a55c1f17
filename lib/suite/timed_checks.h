#pragma once

#include "lib/suite/case.h"

namespace optbench::suite {

// Marks a case as one of `bench`, and gives it the few checks and steps that tell a right kernel
// from a wrong one. --checks and --steps can add to those, but cannot take them away.
void prepare_for_timing(Case& test);

// Whether the case's weights or gradients are meant to overflow.
bool has_edge_values(const CaseConfig& config);

}  // namespace optbench::suite
