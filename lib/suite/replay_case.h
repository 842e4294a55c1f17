// What --grads TRACE means for a case.
#pragma once

#include "lib/subject/drive/replay.h"
#include "lib/suite/axes/axis.h"

namespace optbench::suite {

// The trace's model and hyperparameters, under `given`. Throws InputError if that names a model.
AxisValues with_recorded_defaults(AxisValues given, const subject::Replay& replay);

// Whether a trace replaces that axis's default.
bool is_recorded_axis(const std::string& name);

// Whether the flags ask for a replay, and leave its formats open.
bool replays_every_format(const AxisLists& flags);

}  // namespace optbench::suite
