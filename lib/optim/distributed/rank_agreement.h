// Checks that the ranks were configured alike; otherwise they would silently sum, gather or save
// unrelated values. Each function is collective, and throws InputError on all ranks.
#pragma once

#include "lib/optim/distributed/rank_buffers.h"

namespace optbench::optim {

// Requires the same options and parameter groups on all ranks, the same parameters within each
// process group, and that the pieces under each name tile their tensor.
void require_matching_ranks(const RankBuffers& rank, const std::vector<ParamGroup>& param_groups,
                            const Options& options);

void require_left_out_alike(const RankBuffers& rank, const std::vector<bool>& left_out);

}  // namespace optbench::optim
