// The models that --model knows by name.
#pragma once

#include <string>
#include <vector>

#include "lib/workload/model.h"

namespace optbench::workload {

std::vector<std::string> built_in_model_names();
Model built_in_model(const std::string& name);

}  // namespace optbench::workload
