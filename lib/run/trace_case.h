// A recorded run as a case, so that it is reported like any other.
#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/run/case_result.h"
#include "lib/step/trace/trace.h"
#include "lib/verify/recorded_job.h"

namespace optbench::run {

Case case_of(const subject::Trace& trace);

// The case and the trace must outlive the result. `flags` go into the command that reproduces it.
CaseResult check_trace(const Case& test, const subject::Trace& trace,
                       const verify::TraceOptions& options, const std::string& flags,
                       ThreadPool& pool);

// The command that judges the place again.
std::string check_command(const std::string& place, const std::string& flags);

}  // namespace optbench::run
