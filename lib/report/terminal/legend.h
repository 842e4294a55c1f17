// What the columns and marks of a run's tables mean.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "lib/run/case_result.h"

namespace optbench::report {

// It explains only what was shown. `cases` are those that were printed as tables, and may be none.
std::string legend_text(std::span<const suite::Case> cases,
                        const std::vector<run::CaseResult>& results);

}  // namespace optbench::report
