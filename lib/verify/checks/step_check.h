#pragma once

#include <memory>

#include "lib/verify/param_cast.h"

namespace optbench::verify {

// `step`: each element of each state is within its derived bound of an FP64 step from the same
// state, and the parameter of a lossless master is its cast. The value is the worst error over
// its bound.
std::unique_ptr<Check> make_step_check(const RunLayout& layout, ParamCast& cast);

}  // namespace optbench::verify
