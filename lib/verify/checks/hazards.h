#pragma once

#include <memory>

#include "lib/verify/check.h"

namespace optbench::verify {

// Warns of formats and settings that lose accuracy although every step is right. It stands in for
// `drift`, which a trace cannot give.
std::unique_ptr<Check> make_hazard_warnings(const RunLayout& layout);

}  // namespace optbench::verify
