// What the running of a case has in common, with ranks or without.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "lib/run/case_result.h"
#include "lib/run/run_options.h"
#include "lib/verify/check.h"

namespace optbench::suite {

// It is called from the thread that drives the run. `done` is the share of the whole case.
using ProgressListener = std::function<void(int64_t step, double done)>;

// Fills in what ran the result's case, and the command that runs it there again.
void note_subject(const subject::SubjectDescription& tested, int threads, CaseResult& result);

// After that: sets the findings of the case's checks and of `extra`, and records the trace if the
// result names a folder for one.
void judge_steps(subject::StepSource& steps, const RunOptions& options,
                 const ProgressListener& progress, CaseResult& result,
                 std::vector<std::unique_ptr<verify::Check>> extra = {});

}  // namespace optbench::suite
