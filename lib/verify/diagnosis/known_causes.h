// Mistakes that optimizers are known to make, as changes to the formula.
#pragma once

#include <string>

#include "lib/verify/diagnosis/guess.h"

namespace optbench::verify {

struct KnownCause {
  std::string words;
  Change change;
};

// A mistake that only one rule's formula can make; see Guess::mistake.
inline KnownCause own_mistake(std::string words, int mistake) {
  return {std::move(words), [mistake](Guess& guess) { guess.mistake = mistake; }};
}

// A departure that would pass if it were declared; the words then say how to do that.
KnownCause undeclared_variant(const std::string& words, const std::string& variant);

// Mistakes in the formula, worded for the specimen and in the order to try them.
std::vector<KnownCause> formula_causes(const Specimen& specimen);
// Mistakes of precision. They widen the bound, so they would also admit a small one in the formula.
std::vector<KnownCause> precision_causes(const Specimen& specimen);

// These two, in layout_causes.cpp, are for a kernel that ignores strides. mixed_layouts names the
// mix of layouts that explains the specimen to within `limit` times its bound, or else is empty.
std::string mixed_layouts(const Specimen& specimen, double limit);
// A note on the tensor's strides, to add to a diagnosis. Empty if the tensor is contiguous.
std::string layout_hint(const subject::TensorRecord& tensor);

}  // namespace optbench::verify
