// A case's layout, as the library is told of it.
#pragma once

#include "lib/optim/distributed/options.h"
#include "lib/optim/grouping.h"
#include "lib/subject/library_subject.h"
#include "lib/workload/partition.h"

namespace optbench::subject {

struct Topology {
  workload::Partition partition;
  optim::DistributedOptions options;
  // Set where the gradient's sum is not the fixed tree's: the most roundings that a leaf can pass
  // through on its way to the root. The reasons are for the report.
  std::optional<int> summation_depth = std::nullopt;
  std::vector<std::string> inexact_because = {};
};

// The parameters of one rank, in the model's order and with their positions as ids, in the groups
// that this rank alone would find. The members of a chain become groups of one optimizer.
optim::Grouping parameters_of_rank(const std::vector<TensorRecord>& tensors,
                                   const LibrarySetup& setup, const workload::Partition& partition,
                                   int rank);

}  // namespace optbench::subject
