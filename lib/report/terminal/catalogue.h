// What there is to run.
#pragma once

#include <string>

namespace optbench::report {

std::string suites_text();
std::string axes_text();
// The tables in docs/axes.md.
std::string axes_markdown();

}  // namespace optbench::report
