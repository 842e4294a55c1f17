#include "lib/reference/rules/radam.h"

#include "lib/verify/bounds/formula_bound.h"

namespace optbench::verify {

std::unique_ptr<StepBound> make_radam_bound(const reference::Update& update,
                                            const Roundoff& roundoff) {
  return bound_from<reference::RadamFormula>(update, roundoff);
}

}  // namespace optbench::verify
