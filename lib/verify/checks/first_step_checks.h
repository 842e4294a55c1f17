// The checks that upstream tests use: one value of the first step, within rtol 1e-3 or atol 1e-5 of
// a run with FP32 state. Both values precede the update, so alone they say nothing of an optimizer.
#pragma once

#include <memory>

#include "lib/verify/check.h"

namespace optbench::verify {

inline constexpr double kRelativeTolerance = 1e-3;
inline constexpr double kAbsoluteTolerance = 1e-5;

// `grad_norm`, at the first step whose norm is meant to be finite.
std::unique_ptr<Check> make_grad_norm_check();
// `loss`, of a trained workload.
std::unique_ptr<Check> make_loss_check();

}  // namespace optbench::verify
