#pragma once

#include "lib/bench/timing.h"
#include "lib/report/document.h"

namespace optbench::report {

// Adds to a case's "metrics", and gives it "samples".
void add_timing(const bench::Timing& timing, Document& entry);

// The way back, but for the phases and the relative speeds. It throws as result_in does.
bench::Timing timing_in(const Document& entry);

}  // namespace optbench::report
