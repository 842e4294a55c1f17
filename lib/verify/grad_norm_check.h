#pragma once

#include <memory>

#include "lib/verify/check.h"

namespace optbench::verify {

// `grad_norm`: the first finite norm of the FP32 run, within rtol 1e-3 or atol 1e-5. The norm
// precedes the update, so this alone says nothing about an optimizer.
std::unique_ptr<Check> make_grad_norm_check();

}  // namespace optbench::verify
