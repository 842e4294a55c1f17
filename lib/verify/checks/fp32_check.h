// `fp32`: the weight and moments equal the FP32 run's, and the parameter is their cast.
#pragma once

#include "lib/core/precision.h"

namespace optbench::verify {

// Whether nothing is lost against an FP32 run: fp32 gradients and lossless state.
bool should_equal_fp32(const Storage& storage);

}  // namespace optbench::verify
