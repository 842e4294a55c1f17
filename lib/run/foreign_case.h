// Makes the subject of a case that does not test the library.
#pragma once

#include "lib/run/case_result.h"
#include "lib/run/run_options.h"
#include "lib/suite/case_plan.h"

namespace optbench::suite {

// What the case needs that the harness asks of no other subject; empty if there is nothing.
std::string foreign_obstacle(const CaseConfig& config);

// The plan's tensors get the subject's own formats, and must outlive it. Where those are not the
// case's defaults, it adds a warning; where the case asks for others, it throws Unsupported.
std::unique_ptr<subject::Subject> make_foreign_subject(const Case& test, const RunOptions& options,
                                                       int threads, CasePlan& plan,
                                                       std::vector<std::string>& warnings,
                                                       bool is_timed = false);

}  // namespace optbench::suite
