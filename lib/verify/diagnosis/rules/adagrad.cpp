#include "lib/reference/rules/adagrad.h"

#include "lib/verify/diagnosis/mistaken_math.h"

namespace optbench::verify {

Implementations adagrad_implementations() {
  return {&predict_by<reference::AdagradFormula>, &mistakes_in_any_formula};
}

}  // namespace optbench::verify
