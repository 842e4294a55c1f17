// What `optbench list` prints.
#pragma once

#include <string>

#include "lib/suite/case.h"

namespace optbench::report {

std::string suites_text();
std::string axes_text();
// The tables in docs/axes.md.
std::string axes_markdown();

// Each of the case's groups, with its tensors, their count, its lr and its decay.
std::string groups_text(const suite::Case& test);

}  // namespace optbench::report
