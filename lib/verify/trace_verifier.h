#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/step/trace/trace.h"
#include "lib/verify/allowances.h"
#include "lib/verify/findings.h"

namespace optbench::verify {

struct TraceOptions {
  bool with_reference = false;
  Allowances allowances = {};
};

Findings verify_trace(const subject::Trace& trace, ThreadPool& pool,
                      const TraceOptions& options = {});

}  // namespace optbench::verify
