#pragma once

#include "lib/run/case_result.h"

namespace optbench::report {

// For each planted fault, whether its check and the usual test saw it. Empty if there are none.
std::string fault_table(const std::vector<run::CaseResult>& results);

}  // namespace optbench::report
