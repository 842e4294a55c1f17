// What a case's layout costs on every rank, from the library's own layout code. Nothing is
// allocated.
#pragma once

#include "lib/optim/distributed/rank_cost.h"
#include "lib/suite/case_plan.h"

namespace optbench::suite {

struct LayoutCost {
  std::vector<optim::RankCost> ranks;
  size_t buckets = 0;    // the most on a rank
  int64_t elements = 0;  // that are trained
  int64_t pieces = 0;    // that own them
  // Empty if each of those elements has exactly one owner; otherwise it names one that has not.
  std::string fault;

  // The first with the highest peak.
  size_t fullest_rank() const;
};

LayoutCost cost_of_layout(const CasePlan& plan, const subject::Topology& topology);

// Of the layout that the case runs under; one rank with the plain optimizer if it has none.
LayoutCost cost_of_case(const CasePlan& plan);

}  // namespace optbench::suite
