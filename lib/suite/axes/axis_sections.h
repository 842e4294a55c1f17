// The parts of the axis table, in its order.
#pragma once

#include <vector>

#include "lib/suite/axes/axis.h"

namespace optbench::suite {

std::vector<Axis> optimizer_axes();
std::vector<Axis> group_axes();
std::vector<Axis> schedule_axes();
std::vector<Axis> step_axes();
std::vector<Axis> format_axes();
std::vector<Axis> fp8_axes();
std::vector<Axis> topology_axes();
std::vector<Axis> workload_axes();
std::vector<Axis> subject_axes();
std::vector<Axis> subject_rule_axes();
std::vector<Axis> harness_axes();

}  // namespace optbench::suite
