// `grad_norm` at every step, for a subject whose norm `reference` does not hold to the bit.
#pragma once

#include <memory>

#include "lib/subject/trace_source.h"
#include "lib/verify/check.h"

namespace optbench::verify {

// It is left out if the subject reports no norm.
std::unique_ptr<Check> make_foreign_norm_check(const RunLayout& layout);

// Each rank's norm is the logical gradient's, the gradient is clipped by it, and one that is not
// finite is skipped.
std::unique_ptr<Check> make_trace_norm_check(const subject::TraceSource& source);

}  // namespace optbench::verify
