#include "lib/verify/diagnosis/implementations.h"

namespace optbench::verify {

// No update of an unknown rule fails, so there is none to explain.
Implementations unknown_implementations() {
  return {[](GuessedElement& element) { return element.p; },
          [](const Hyperparameters& /*declared*/) { return std::vector<KnownCause>(); }};
}

}  // namespace optbench::verify
