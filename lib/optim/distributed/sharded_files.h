// A sharded state dict as a folder; docs/library.md describes it. Both functions are collective.
#pragma once

#include <filesystem>

#include "lib/comm/communicator.h"
#include "lib/optim/distributed/sharded_state.h"

namespace optbench::optim {

void write_sharded_checkpoint(comm::Communicator& world, const ShardedStateDict& state,
                              const std::filesystem::path& folder);

// `choose` is given the list of all pieces and parameters, before any array is read, and removes
// those that this rank does not need. Throws InputError if no rank keeps a parameter.
ShardedStateDict read_sharded_checkpoint(comm::Communicator& world,
                                         const std::filesystem::path& folder,
                                         const std::function<void(ShardedStateDict&)>& choose);

}  // namespace optbench::optim
