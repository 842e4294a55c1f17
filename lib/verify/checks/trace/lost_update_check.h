#pragma once

#include <memory>

#include "lib/step/trace/trace_source.h"
#include "lib/verify/check.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

// `movement` in a recorded job: 16-bit weights with no master lose at most half of the update.
std::unique_ptr<Check> make_lost_update_check(const subject::TraceSource& source,
                                              JobFaults& faults);

}  // namespace optbench::verify
