#pragma once

#include "lib/report/gate/comparison.h"

namespace optbench::report {

// Both show the first few differences of each kind; the JSON has all.
std::string comparison_text(const Comparison& comparison, bool colour);
std::string comparison_markdown(const Comparison& comparison);

}  // namespace optbench::report
