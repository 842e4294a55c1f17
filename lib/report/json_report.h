// The JSON report; docs/reports.md describes its fields.
#pragma once

#include <string>
#include <vector>

#include "lib/report/environment.h"
#include "lib/suite/case_result.h"
#include "lib/suite/selection.h"
#include "lib/verify/trace_diff.h"

namespace optbench::report {

std::string json_report(const Environment& environment, const suite::Selection& selection,
                        const std::vector<suite::CaseResult>& results,
                        suite::ExitStatus exit_status);

std::string diff_json(const subject::Trace& first, const subject::Trace& second,
                      const verify::TraceDifference& difference);

}  // namespace optbench::report
