// Mistakes that optimizers are known to make, as changes to the formula.
#pragma once

#include <string>

#include "lib/verify/diagnosis/guess.h"

namespace optbench::verify {

struct KnownCause {
  std::string words;
  Change change;
};

inline KnownCause own_mistake(std::string words, int mistake) {
  return {std::move(words), [mistake](Guess& guess) { guess.mistake = mistake; }};
}

// A departure that would pass if it were declared; the words then say how to do that.
KnownCause undeclared_variant(const std::string& words, const std::string& variant);

// Both lists are worded for that specimen, and in the order to try them.
std::vector<KnownCause> formula_causes(const Specimen& specimen);
// These widen the bound, so they would also admit a small mistake in the formula.
std::vector<KnownCause> precision_causes(const Specimen& specimen);

}  // namespace optbench::verify
