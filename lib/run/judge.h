// Puts a case's steps through the checks, whether a rig takes them now or a recorder saved them.
#pragma once

#include <functional>

#include "lib/run/rig.h"

namespace optbench::run {

// Called from the thread that drives the run. `done` is the share of the whole case, from 0 to 1.
using ProgressListener = std::function<void(int64_t step, double done)>;

// Runs a fresh rig to its end, and fills in what was tested, the findings and the digest. The
// status is left to settle_verdict. If the result names a trace folder, the steps are recorded
// there. With ranks, each gets the same findings and rank 0 the digest; if one throws, abort the
// world.
void judge(Rig& rig, const ProgressListener& progress, CaseResult& result);

// The same for a recorded job. No suite expects anything of it, so this sets the status too.
void judge(verify::RecordedJob& job, CaseResult& result);

}  // namespace optbench::run
