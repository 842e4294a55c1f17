// A probe is a small stand-in for a case, with its optimizer, formats and schedule, on which only
// `drift` is judged. Drift depends on time and on the spread of the gradients' sizes, and hardly on
// the model's size, so a probe can take the steps that the case cannot afford.
#pragma once

#include <string>

#include "lib/run/probe_cache.h"
#include "lib/suite/case.h"

namespace optbench::run {

// Whether what the moments lose depends on the range of a whole tensor's gradients.
bool has_tensor_scaled_moment(const suite::CaseConfig& config);
// Whether the weights that take the updates (the masters, if there are any) are narrower than fp32.
bool has_lossy_weights(const suite::CaseConfig& config);

// The probe of `test` on the gradients `grads`. Probes with equal ids give equal results. Throws
// InputError if the settings allow no run of that length, or if it would take too long.
suite::Case probe_of(const suite::Case& test, const std::string& grads, int64_t steps,
                     ProbeCache& cache, bool keeps_lr_constant = false);

}  // namespace optbench::run
