// Finds the schedule that gives a job's recorded learning rates.
#pragma once

#include <optional>
#include <span>

#include "lib/suite/axes/axis.h"

namespace optbench::importer {

// `rates` has the lr of each applied step, from the first. Gives `lr` and the schedule's axes if a
// linear warm-up and a constant, linear or cosine rest reproduce them all, and else none.
std::optional<suite::AxisValues> fitted_schedule(std::span<const double> rates);

}  // namespace optbench::importer
