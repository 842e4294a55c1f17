#include "lib/reference/rules/toy.h"

#include "lib/verify/diagnosis/implementations.h"

namespace optbench::verify {

Implementations toy_implementations() {
  return {[](GuessedElement& e) {
            const auto next =
                reference::Rule<Algorithm::toy, double>({e.guess.update.values})(e.g, e.p, e.old);
            e.next = next.moments;
            return next.p;
          },
          [](const Hyperparameters&) { return std::vector<KnownCause>(); },
          [](const reference::Update&, DType) { return std::vector<Formula>(); }};
}

}  // namespace optbench::verify
