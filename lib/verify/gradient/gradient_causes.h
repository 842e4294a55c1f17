// Says why gradients are no multiple of the sum of their passes. Each cause is another way to make
// the gradient, and is named only if the gradients are then within the bound.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/verify/allowances.h"
#include "lib/verify/gradient/multiple.h"

namespace optbench::verify {

struct GradientCause {
  std::string words;
  std::optional<Allowable> kind;  // what --allow calls it; empty if no job means it
};

// `wrong` holds gradients of one rank. `last` is the step before, if that was recorded.
GradientCause cause_of_gradients(const std::vector<GivenGradient>& wrong, int64_t passes,
                                 const StepLedger* last);

// As "pass 3 of 4 is" or "passes 1 to 3 of 4 are". `numbers` ascend from 0.
std::string passes_in_words(const std::vector<int64_t>& numbers, int64_t passes);

}  // namespace optbench::verify
