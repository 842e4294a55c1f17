// What a case's layout costs on every rank, from the library's own layout code. Nothing is
// allocated.
#pragma once

#include "lib/optim/distributed/rank_cost.h"
#include "lib/suite/case_plan.h"

namespace optbench::run {

struct LayoutCost {
  std::vector<optim::RankCost> ranks;
  size_t buckets = 0;    // the most that one rank has
  int64_t elements = 0;  // of the trained tensors
  int64_t pieces = 0;    // the parts into which the ranks cut those tensors
  // Empty if each of those elements has exactly one owner; otherwise it names one that has not.
  std::string fault;

  // The first rank that has the highest peak of memory.
  size_t fullest_rank() const;
};

LayoutCost cost_of_layout(const suite::CasePlan& plan, const subject::Topology& topology);

// The cost of the case's own layout, or of the plain optimizer if the case has no ranks.
LayoutCost cost_of_case(const suite::CasePlan& plan);

}  // namespace optbench::run
