// Mistakes that optimizers are known to make, as changes to the formula.
#pragma once

#include <string>

#include "lib/verify/diagnosis/guess.h"

namespace optbench::verify {

struct KnownCause {
  std::string words;
  Change change;
};

// Both are worded for that specimen, and in the order to try them.
std::vector<KnownCause> formula_causes(const Specimen& specimen);
// These widen the bound, so they would also admit a small mistake in the formula.
std::vector<KnownCause> precision_causes(const Specimen& specimen);

}  // namespace optbench::verify
