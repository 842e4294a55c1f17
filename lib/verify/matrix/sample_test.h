// What can be told of a Muon update from any part of a tensor. It finds only gross faults, and
// costs so little that it is put to every tensor at every step.
#pragma once

#include <string_view>

#include "lib/verify/check.h"

namespace optbench::verify {

// What is wrong with the slice's weights; empty if nothing shows.
std::string_view fault_in_sample(const StepHeader& header, const StepSlice& slice);

}  // namespace optbench::verify
