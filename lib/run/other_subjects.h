// Makes the subject of a case that does not test the library.
#pragma once

#include "lib/run/case_result.h"
#include "lib/run/run_options.h"
#include "lib/suite/case_plan.h"

namespace optbench::run {

// Why the case must be skipped, if it asks another subject for what only the library is driven
// through. Otherwise empty.
std::string library_only_feature(const CaseConfig& config);

// The subject writes its own formats into the plan's tensors, which must outlive it. Replacing a
// default of fp32 adds a warning; replacing a format that the case asked for throws Unsupported.
std::unique_ptr<subject::Subject> make_other_subject(const Case& test, const RunOptions& options,
                                                     int threads, suite::CasePlan& plan,
                                                     std::vector<std::string>& warnings,
                                                     bool is_timed);

}  // namespace optbench::run
