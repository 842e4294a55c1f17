// Sorts parameters into groups by rules for weight decay and learning rate.
#pragma once

#include <string>
#include <vector>

#include "lib/core/grouping_rules.h"
#include "lib/core/hyperparameters.h"
#include "lib/optim/parameter.h"

namespace optbench::optim {

struct Grouping {
  std::vector<Parameter> parameters;  // all but the frozen ones, with their group and id set
  std::vector<ParamGroup> groups;     // in the order of their first parameters
  std::vector<std::string> warnings;  // about rules that matched no parameter
};

// Each group is `base` with its lr, min_lr, lr_mult and wd_mult set by the rules.
Grouping group_parameters(std::vector<Parameter> parameters, const ParamGroup& base,
                          const GroupingRules& rules = {});

}  // namespace optbench::optim
