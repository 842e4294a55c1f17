#pragma once

#include <cstdint>

#include "kernels/coefficients.h"
#include "lib/core/hyperparameters.h"

namespace optbench::optim {

kernels::Coefficients coefficients_for(const Hyperparameters& in_force, int64_t step,
                                       uint64_t seed);

// Throws InputError for a rule that optbench can judge, but has no kernel for.
void require_kernel(Algorithm algorithm);

}  // namespace optbench::optim
