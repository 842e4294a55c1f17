#pragma once

#include <memory>

#include "lib/step/trace/trace_source.h"
#include "lib/verify/check.h"

namespace optbench::verify {

// `replicas` in a trace: the shards tile each tensor and step alike, ranks that hold one shard hold
// the same gradient and state, and all ranks skip alike. Where a file does not list its replicas,
// they are the ranks with that name and offset.
std::unique_ptr<Check> make_trace_replicas_check(const subject::TraceSource& source);

}  // namespace optbench::verify
