#include "lib/reference/rules/radam.h"

#include "lib/verify/diagnosis/mistaken_math.h"

namespace optbench::verify {
namespace {

std::vector<KnownCause> radam_mistakes(const Hyperparameters& h) {
  std::vector<KnownCause> causes = mistakes_in_any_formula(h);
  causes.push_back(as_adam("nothing is rectified: the update is Adam's"));
  causes.push_back(
      own_mistake("the rectified update begins at another step than the first with rho_t > 5",
                  MistakenMath::takes_other_branch));
  return causes;
}

}  // namespace

Implementations radam_implementations() {
  return {&predict_by<reference::RadamFormula>, &radam_mistakes};
}

}  // namespace optbench::verify
