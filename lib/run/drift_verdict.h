// A lossy format's `drift` has one verdict, from up to three kinds of run: the case's own, a probe
// that is long enough to settle it, and a probe on heavy-tailed gradients.
#pragma once

#include "lib/run/judge.h"

namespace optbench::run {

// Both are empirical; docs/reference/evidence.md has the trials. A few recorded steps that are
// drawn again and again give each element a steadier gradient than it really has, which understates
// the error.
inline constexpr int64_t kFewestStepsToResample = 3;
inline constexpr double kResamplingMargin = 2;

// Runs a case of one rank that has the drift check, and gives what that check found.
verify::DriftRun run_probe(const Case& probe, const RunOptions& options,
                           const ProgressListener& progress);

// Runs the probes that the result's case still needs. It lists every run in the findings, and gives
// the drift check the result of the run that decided. Call it before settle_verdict.
void settle_drift(const RunOptions& options, const ProgressListener& progress, CaseResult& result);

// As "a probe of 16,640 elements, for 200 steps on heavy-tailed gradients (wide)".
std::string describe_drift_run(const verify::DriftRun& run);

// The run whose result the drift check has; null if the formats are lossless or nothing was run.
const verify::DriftRun* deciding_drift_run(const verify::Findings& findings);

// The metrics of the deciding run, or else those of the case's own run; null if there are none.
const verify::Drift* telling_drift(const verify::Findings& findings);

}  // namespace optbench::run
