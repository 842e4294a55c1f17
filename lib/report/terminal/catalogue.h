// What `optbench list` prints.
#pragma once

#include <string>

#include "lib/suite/case.h"

namespace optbench::report {

// The column at which the meanings start, in a list of flags.
inline constexpr size_t kFlagColumn = 31;

std::string suites_text();
// How axes are given, and then each with its meaning, default and values. --help-all has it too.
std::string axes_text();

// Each of the case's groups, with its tensors, their count, its lr and its decay.
std::string groups_text(const suite::Case& test);

}  // namespace optbench::report
