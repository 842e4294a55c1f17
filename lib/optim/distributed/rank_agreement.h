// Ranks that were told different things would sum, gather or save unrelated values, and none would
// notice. Each function is collective, and throws InputError on all ranks.
#pragma once

#include "lib/optim/distributed/rank_buffers.h"

namespace optbench::optim {

// The options and groups are the same everywhere, so are the parameters within each process group,
// and the pieces of each name tile its tensor.
void require_matching_ranks(const RankBuffers& rank, const std::vector<ParamGroup>& param_groups,
                            const Options& options);

void require_left_out_alike(const RankBuffers& rank, const std::vector<bool>& left_out);

}  // namespace optbench::optim
