#include "lib/reference/rules/adamax.h"

#include "lib/verify/bounds/formula_bound.h"

namespace optbench::verify {

std::unique_ptr<StepBound> make_adamax_bound(const reference::Update& update,
                                             const Roundoff& roundoff) {
  return bound_from<reference::AdamaxFormula>(update, roundoff);
}

}  // namespace optbench::verify
