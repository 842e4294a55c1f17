#pragma once

#include <string>

#include "lib/core/grouping_rules.h"
#include "lib/core/hyperparameters.h"

namespace optbench::reference {

// The settings that the rules give to one tensor: the reference for optim::group_parameters.
ParamGroup settings_for(const std::string& name, const Shape& shape, bool is_embedding_or_output,
                        ParamGroup base, const GroupingRules& rules);

}  // namespace optbench::reference
