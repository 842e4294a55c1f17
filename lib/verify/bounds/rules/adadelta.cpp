#include "lib/reference/rules/adadelta.h"

#include "lib/verify/bounds/formula_bound.h"

namespace optbench::verify {

std::unique_ptr<StepBound> make_adadelta_bound(const reference::Update& update,
                                               const Roundoff& roundoff) {
  return bound_from<reference::AdadeltaFormula>(update, roundoff);
}

}  // namespace optbench::verify
