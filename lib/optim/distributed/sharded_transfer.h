// Moves state between a rank's optimizer and a sharded state dict.
#pragma once

#include "lib/optim/distributed/rank_buffers.h"
#include "lib/optim/distributed/sharded_state.h"
#include "lib/optim/engine.h"

namespace optbench::optim {

// collect_state and distribute_state are collective. They throw on all ranks, before any change.
ShardedStateDict collect_state(const RankBuffers& rank, const Engine& engine, ShardingType type);
void distribute_state(const RankBuffers& rank, Engine& engine, const ShardedStateDict& state);

// Drops the pieces, and the parameters' counts, that this rank has no use for.
void keep_needed(const RankBuffers& rank, ShardedStateDict& state);

}  // namespace optbench::optim
