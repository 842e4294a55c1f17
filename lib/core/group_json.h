// A group's values in JSON, under PyTorch's names, as traces and checkpoints hold them.
#pragma once

#include "lib/core/io/json.h"
#include "lib/core/rule_spec.h"

namespace optbench {

// Only the rule's own fields, and its name as "optimizer".
Json to_json(const Hyperparameters& values);
// Throws InputError or Json::exception. `algorithm` is for a group that does not name its own.
Hyperparameters hyperparameters_from(const Json& group, Algorithm algorithm);

}  // namespace optbench
