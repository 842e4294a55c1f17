// How a case's model is spread over ranks, and the library's options for that.
#pragma once

#include "lib/optim/distributed/options.h"
#include "lib/optim/grouping.h"
#include "lib/subject/library_subject.h"
#include "lib/workload/partition.h"

namespace optbench::subject {

struct Topology {
  workload::Partition partition;
  optim::DistributedOptions options;
  // Set if gradients are not summed by the fixed tree: the most roundings that one term can pass
  // through on its way into the sum. `inexact_because` gives the reasons, for the report.
  std::optional<int> summation_depth = std::nullopt;
  std::vector<std::string> inexact_because = {};
};

// The parameters of one rank, in the model's order and with their positions as ids, in the groups
// that this rank alone would find. The members of a chain become groups of one optimizer.
optim::Grouping parameters_of_rank(const std::vector<TensorRecord>& tensors,
                                   const LibrarySetup& setup, const workload::Partition& partition,
                                   int rank);

}  // namespace optbench::subject
