// What is known of how other programs implement a rule, rightly and wrongly. It explains a result,
// and never decides one. Each rule's file in rules/ defines its own.
#pragma once

#include <string_view>
#include <vector>

#include "lib/verify/diagnosis/known_causes.h"

namespace optbench::verify {

// One element's scaled gradient, weight and moments.
struct Element {
  float g;
  float p;
  PerMoment<float> moments;
};

// A program's order of operations, to be matched bit for bit.
struct Formula {
  std::string_view owner;  // as "PyTorch's"
  std::function<void(Element&)> apply;
};

struct Implementations {
  // The weight after a guess's formula, which also gives the element its new moments.
  double (*predict)(GuessedElement& element);
  // The mistakes that are particular to the rule, in the order to try them.
  std::vector<KnownCause> (*mistakes)(const Hyperparameters& declared);
  // Other programs' formulas: always the same programs in the same order, whatever the arguments.
  // Null if none is known.
  std::vector<Formula> (*formulas)(const reference::Update& update, DType math) = nullptr;
  // A mistake that shows only in many elements together, or else "". Null if none is known.
  std::string (*explain)(const Specimen& specimen) = nullptr;
  // Which of the rule's variants the settings make, as a pass names it. Null if it has only one.
  std::string (*variant)(const Hyperparameters& declared) = nullptr;
};

#define OPTBENCH_DECLARE(name) Implementations name##_implementations();
OPTBENCH_RULES(OPTBENCH_DECLARE)
#undef OPTBENCH_DECLARE

inline const Implementations& implementations_of(Algorithm algorithm) {
#define OPTBENCH_ROW(name) name##_implementations(),
  static const std::array all{OPTBENCH_RULES(OPTBENCH_ROW)};
#undef OPTBENCH_ROW
  return all.at(static_cast<size_t>(algorithm));
}

}  // namespace optbench::verify
