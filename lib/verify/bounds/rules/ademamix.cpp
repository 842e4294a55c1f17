#include "lib/reference/rules/ademamix.h"

#include "lib/verify/bounds/formula_bound.h"

namespace optbench::verify {

std::unique_ptr<StepBound> make_ademamix_bound(const reference::Update& update,
                                               const Roundoff& roundoff) {
  return bound_from<reference::AdemamixFormula>(update, roundoff);
}

}  // namespace optbench::verify
