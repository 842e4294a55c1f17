#include "lib/reference/rules/nadam.h"

#include "lib/verify/bounds/formula_bound.h"

namespace optbench::verify {

std::unique_ptr<StepBound> make_nadam_bound(const reference::Update& update,
                                            const Roundoff& roundoff) {
  return bound_from<reference::NadamFormula>(update, roundoff);
}

}  // namespace optbench::verify
