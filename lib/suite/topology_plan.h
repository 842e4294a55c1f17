#pragma once

#include "lib/subject/topology.h"
#include "lib/suite/case_config.h"

namespace optbench::suite {

// How the case is split over the ranks of `mesh`. Throws InputError, naming what does not divide or
// go together.
subject::Topology plan_topology(const CaseConfig& config, const workload::Model& model,
                                const comm::Mesh& mesh);

}  // namespace optbench::suite
