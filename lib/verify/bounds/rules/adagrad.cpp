#include "lib/reference/rules/adagrad.h"

#include "lib/verify/bounds/formula_bound.h"

namespace optbench::verify {

std::unique_ptr<StepBound> make_adagrad_bound(const reference::Update& update,
                                              const Roundoff& roundoff) {
  return bound_from<reference::AdagradFormula>(update, roundoff);
}

}  // namespace optbench::verify
