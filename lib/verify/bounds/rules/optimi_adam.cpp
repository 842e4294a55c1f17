#include "lib/reference/rules/optimi_adam.h"

#include "lib/verify/bounds/formula_bound.h"

namespace optbench::verify {

std::unique_ptr<StepBound> make_optimi_adam_bound(const reference::Update& update,
                                                  const Roundoff& roundoff) {
  return bound_from<reference::OptimiAdamFormula>(update, roundoff);
}

}  // namespace optbench::verify
