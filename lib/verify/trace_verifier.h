#pragma once

#include "lib/subject/trace_source.h"
#include "lib/verify/findings.h"

namespace optbench::verify {

// Puts a trace through every check that applies to it; `reference` only if it is asked for.
Findings verify_trace(const subject::Trace& trace, ThreadPool& pool, bool with_reference = false);

}  // namespace optbench::verify
