#pragma once

#include "lib/bench/timing.h"
#include "lib/report/document.h"

namespace optbench::report {

// Adds to a case's "metrics", and gives it "samples".
void add_timing(const bench::Timing& timing, Document& entry);

// Reads a timing back, without its phases and relative speeds. Throws as result_in does.
bench::Timing timing_in(const Document& entry);

}  // namespace optbench::report
