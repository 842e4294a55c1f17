// Timings, for the terminal.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "lib/report/terminal/case_table.h"

namespace optbench::report {

inline constexpr std::array<CaseTable::CheckColumn, 5> kTimingColumns{{{"step", "step", 8},
                                                                       {"spread", "+-", 3},
                                                                       {"speed", "par/s", 5},
                                                                       {"roofline", "roof", 4},
                                                                       {"peak", "peak", 9}}};

// As "12.3 ms".
std::string duration_text(double seconds);
std::string timing_cell(const run::CaseResult& result, std::string_view column);

// The legend of the timing columns, and then each case's phases, bytes and relative speeds.
std::string timing_details(const std::vector<run::CaseResult>& results);

}  // namespace optbench::report
