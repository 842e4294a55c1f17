#pragma once

#include "lib/suite/selection.h"

namespace optbench::suite {

inline constexpr size_t kMostShards = 100'000;

// Keeps only the cases of the shard that `text` names, such as "2/5", and records the others' ids
// in selection.shard. Throws InputError.
void keep_shard(const std::string& text, Selection& selection);

}  // namespace optbench::suite
