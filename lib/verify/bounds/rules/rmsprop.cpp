#include "lib/reference/rules/rmsprop.h"

#include "lib/verify/bounds/formula_bound.h"

namespace optbench::verify {

std::unique_ptr<StepBound> make_rmsprop_bound(const reference::Update& update,
                                              const Roundoff& roundoff) {
  return bound_from<reference::RmspropFormula>(update, roundoff);
}

}  // namespace optbench::verify
