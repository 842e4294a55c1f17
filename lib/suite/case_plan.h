// What a case means for each tensor of its model, worked out by the reference.
#pragma once

#include <string>
#include <vector>

#include "lib/subject/library_subject.h"
#include "lib/subject/recipe.h"
#include "lib/subject/topology.h"
#include "lib/suite/case_config.h"

namespace optbench::suite {

struct CasePlan {
  std::vector<subject::TensorRecord> tensors;
  subject::Recipe recipe;
  subject::LibrarySetup library;
  std::optional<subject::Topology> topology;   // if it has ranks
  std::optional<subject::Topology> resharded;  // what resume loads under, if that is another layout
  std::vector<std::string> warnings;           // about patterns that pick nothing
};

// Throws InputError, with the reason, for settings that do not go together.
CasePlan plan_case(const CaseConfig& config, const workload::Model& model, int64_t steps);

}  // namespace optbench::suite
