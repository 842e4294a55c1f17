#pragma once

#include <memory>

#include "lib/verify/check.h"

namespace optbench::verify {

// Says which library's order of operations gives the subject's bits, on a sample of its first
// steps. It judges nothing.
std::unique_ptr<Check> make_formula_match();

}  // namespace optbench::verify
