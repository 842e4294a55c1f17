#pragma once

#include "lib/optim/engine.h"
#include "lib/optim/state_dict.h"

namespace optbench::optim {

// Sets the weights that the next update starts from, and leaves the parameters alone.
void reload_from(Engine& engine, const ModelStateDict& model);

}  // namespace optbench::optim
