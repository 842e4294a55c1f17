#pragma once

#include "lib/suite/selection.h"

namespace optbench::suite {

inline constexpr size_t kMostShards = 100'000;

// `text` is as "2/5". Throws InputError.
void keep_shard(const std::string& text, Selection& selection);

}  // namespace optbench::suite
