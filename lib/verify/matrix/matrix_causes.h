#pragma once

#include <span>
#include <string>

#include "lib/verify/matrix/matrix_step.h"

namespace optbench::verify {

// Why these steps fail their tests, or kNoKnownCause. Most is tried on the first, which should be
// the smallest. A departure is named only if it passes the same tests.
std::string matrix_cause(std::span<const MatrixStep* const> failures);

}  // namespace optbench::verify
