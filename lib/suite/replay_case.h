// What --grads TRACE means for a case.
#pragma once

#include "lib/subject/drive/replay.h"
#include "lib/suite/axes/axis.h"

namespace optbench::suite {

// The axis values that replay a group with these settings.
AxisValues recorded_values(const Hyperparameters& h);

// The trace's model and hyperparameters, under `given`. Throws InputError if that names a model.
AxisValues with_recorded_defaults(AxisValues given, const subject::Replay& replay);

// Leaves out the format of each order of moment that the case's rules do not keep.
AxisValues without_unused_formats(AxisValues given, const CaseConfig& config);

// Whether a trace replaces that axis's default, and the axis is not another rule's.
bool is_recorded_axis(const std::string& name, const CaseConfig& config);

// Whether the flags ask for a replay, and leave its formats open.
bool replays_every_format(const AxisLists& flags);

}  // namespace optbench::suite
