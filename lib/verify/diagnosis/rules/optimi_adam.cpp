#include "lib/reference/rules/optimi_adam.h"

#include "lib/verify/diagnosis/mistaken_math.h"

namespace optbench::verify {
namespace {

std::vector<KnownCause> optimi_adam_mistakes(const Hyperparameters& h) {
  std::vector<KnownCause> causes = mistakes_in_any_formula(h);
  causes.push_back(as_adam("the moments are kept with their bias, as PyTorch's Adam keeps them"));
  causes.push_back(
      own_mistake("Kahan's compensation is not kept, so what rounding takes from an update is lost",
                  MistakenMath::drops_compensation));
  return causes;
}

}  // namespace

Implementations optimi_adam_implementations() {
  return {&predict_by<reference::OptimiAdamFormula>, &optimi_adam_mistakes};
}

}  // namespace optbench::verify
