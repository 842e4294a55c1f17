// A recorded job's lr, loss scale, gradient norm and skips over its steps, for the report.
#pragma once

#include "lib/report/document.h"
#include "lib/step/trace/trace.h"
#include "lib/verify/findings.h"

namespace optbench::report {

// Its size does not grow with the job's length. It is null if the trace has no log of its steps.
Document timeline_json(const subject::Trace& trace, const verify::Findings& findings);

}  // namespace optbench::report
