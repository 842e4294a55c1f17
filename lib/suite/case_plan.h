// What a case means for each tensor of its model, worked out by the reference.
#pragma once

#include <string>
#include <vector>

#include "lib/subject/library_subject.h"
#include "lib/subject/run_settings.h"
#include "lib/subject/topology.h"
#include "lib/suite/case_config.h"
#include "lib/verify/findings.h"

namespace optbench::suite {

struct CasePlan {
  std::vector<subject::TensorRecord> tensors;
  subject::RunSettings recipe;
  subject::LibrarySetup library;
  std::optional<subject::Topology> topology;   // if it has ranks
  std::optional<subject::Topology> resharded;  // the layout of --reshard-to
  std::vector<std::string> warnings;           // about settings that have no effect
  std::vector<verify::Unchecked> unchecked;    // those of the warnings that leave a question open
};

// Throws InputError, with the reason, for settings that do not go together.
CasePlan plan_case(const CaseConfig& config, const workload::Model& model, int64_t steps);

}  // namespace optbench::suite
