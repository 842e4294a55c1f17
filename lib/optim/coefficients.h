#pragma once

#include <cstdint>

#include "kernels/update_rule.h"
#include "lib/core/hyperparameters.h"

namespace optbench::optim {

kernels::Coefficients coefficients_for(const Hyperparameters& in_force, int64_t step,
                                       uint64_t seed);

}  // namespace optbench::optim
