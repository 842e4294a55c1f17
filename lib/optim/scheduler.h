#pragma once

#include <cstdint>

#include "lib/core/hyperparameters.h"
#include "lib/core/schedule.h"

namespace optbench::optim {

// Before the group's multipliers. Throws InputError past the last cycle of a lambda schedule.
double scheduled_lr(const Schedule& schedule, const ParamGroup& group, int64_t position);
double scheduled_weight_decay(const Schedule& schedule, const ParamGroup& group, int64_t position);

}  // namespace optbench::optim
