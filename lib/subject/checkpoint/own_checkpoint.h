// The two kinds of checkpoint that optbench::optim writes: a file, and a folder of shards.
#pragma once

#include <memory>

#include "lib/step/checkpoint/checkpoint.h"

namespace optbench::subject {

// Null if another program wrote the place. It verifies every checksum, and throws InputError.
std::unique_ptr<Checkpoint> open_own_checkpoint(const std::filesystem::path& place);

}  // namespace optbench::subject
