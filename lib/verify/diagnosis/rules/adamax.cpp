#include "lib/reference/rules/adamax.h"

#include "lib/verify/diagnosis/mistaken_math.h"

namespace optbench::verify {

Implementations adamax_implementations() {
  return {&predict_by<reference::AdamaxFormula>, &mistakes_in_any_formula};
}

}  // namespace optbench::verify
