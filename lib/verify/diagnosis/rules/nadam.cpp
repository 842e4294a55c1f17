#include "lib/reference/rules/nadam.h"

#include "lib/verify/diagnosis/mistaken_math.h"

namespace optbench::verify {
namespace {

std::vector<KnownCause> nadam_mistakes(const Hyperparameters& h) {
  std::vector<KnownCause> causes = mistakes_in_any_formula(h);
  causes.push_back(as_adam("there is no Nesterov momentum: the update is Adam's"));
  return causes;
}

}  // namespace

Implementations nadam_implementations() {
  return {&predict_by<reference::NadamFormula>, &nadam_mistakes};
}

}  // namespace optbench::verify
