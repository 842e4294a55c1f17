#pragma once

#include <memory>

#include "lib/verify/checks/fp32_run.h"
#include "lib/verify/param_cast.h"

namespace optbench::verify {

// Whether nothing is lost against an FP32 run: fp32 gradients and lossless state.
bool should_equal_fp32(const Storage& storage);

// `fp32`: the weight and moments equal the FP32 run's, and the parameter is their cast.
std::unique_ptr<Check> make_fp32_check(const RunLayout& layout, const Fp32Run& run,
                                       ParamCast& cast);

}  // namespace optbench::verify
