#pragma once

#include <memory>

#include "lib/verify/check.h"

namespace optbench::verify {

// Keeps an idle run from passing: adds a failed check, `movement`, if every step was skipped or no
// weight moved although one should have. Warns where the run never exercised what it asked for,
// and where weights end up infinite or NaN, which the other checks can only match by class.
std::unique_ptr<Check> make_movement_check(const RunLayout& layout);

}  // namespace optbench::verify
