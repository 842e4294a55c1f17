#include "lib/reference/rules/adadelta.h"

#include "lib/verify/diagnosis/mistaken_math.h"

namespace optbench::verify {

Implementations adadelta_implementations() {
  return {&predict_by<reference::AdadeltaFormula>, &mistakes_in_any_formula};
}

}  // namespace optbench::verify
