// Timings, for the terminal.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "lib/report/terminal/case_table.h"

namespace optbench::report {

inline constexpr auto kTimingColumns = std::to_array<CaseTable::CheckColumn>({
    {"step", "per step", 8, "the median time of a step"},
    {"spread", "+-", 3, "from that median to the quartiles"},
    {"speed", "par/s", 5, "parameters updated in a second"},
    {"roofline", "roof", 4, "share of the speed that memory allows"},
    {"peak", "peak", 9, "the measured peak of memory"},
});

// As "12.3 ms".
std::string duration_text(double seconds);
std::string timing_cell(const run::CaseResult& result, std::string_view column);

// Each case's phases, bytes and relative speeds.
std::string timing_details(const std::vector<run::CaseResult>& results);

}  // namespace optbench::report
