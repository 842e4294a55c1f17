// The learning rate and weight decay that a Schedule gives after a number of applied steps.
#pragma once

#include <cstdint>

#include "lib/core/hyperparameters.h"
#include "lib/core/schedule.h"

namespace optbench::optim {

// The lr before the group's lr_mult. Throws InputError past the last cycle of a lambda schedule.
double scheduled_lr(const Schedule& schedule, const ParamGroup& group, int64_t position);
double scheduled_weight_decay(const Schedule& schedule, const ParamGroup& group, int64_t position);

}  // namespace optbench::optim
