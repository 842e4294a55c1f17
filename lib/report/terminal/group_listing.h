#pragma once

#include <string>

#include "lib/suite/case.h"

namespace optbench::report {

// Each of the case's groups, with its tensors, their count, its lr and its decay.
std::string groups_text(const suite::Case& test);

}  // namespace optbench::report
