#include "lib/reference/rules/rmsprop.h"

#include "lib/verify/diagnosis/mistaken_math.h"

namespace optbench::verify {

Implementations rmsprop_implementations() {
  return {&predict_by<reference::RmspropFormula>, &mistakes_in_any_formula};
}

}  // namespace optbench::verify
