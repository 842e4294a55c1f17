#pragma once

#include <nlohmann/json.hpp>

#include "lib/bench/timing.h"

namespace optbench::report {

// Adds to a case's "metrics", and gives it "samples".
void add_timing(const bench::Timing& timing, nlohmann::ordered_json& entry);

}  // namespace optbench::report
