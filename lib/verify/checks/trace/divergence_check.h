#pragma once

#include <memory>

#include "lib/step/trace/trace_source.h"
#include "lib/verify/check.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

// `finite`: a weight or moment that was finite stays so, in the steps and in the saved states.
std::unique_ptr<Check> make_divergence_check(const subject::TraceSource& source, JobFaults& faults);

}  // namespace optbench::verify
