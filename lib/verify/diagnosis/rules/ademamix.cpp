#include "lib/reference/rules/ademamix.h"

#include "lib/verify/diagnosis/mistaken_math.h"

namespace optbench::verify {
namespace {

std::vector<KnownCause> ademamix_mistakes(const Hyperparameters& h) {
  std::vector<KnownCause> causes = mistakes_in_any_formula(h);
  causes.push_back(
      {"the slow moment does not reach the update", [](Guess& g) { g.values().set("alpha", 0); }});
  return causes;
}

}  // namespace

Implementations ademamix_implementations() {
  return {&predict_by<reference::AdemamixFormula>, &ademamix_mistakes};
}

}  // namespace optbench::verify
