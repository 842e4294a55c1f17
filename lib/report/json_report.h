// The JSON report; docs/report.schema.json describes its fields.
#pragma once

#include <string>
#include <vector>

#include "lib/report/document.h"
#include "lib/run/case_result.h"
#include "lib/suite/selection.h"
#include "lib/verify/diff/trace_diff.h"

namespace optbench::report {

// What the report of a run and that of a plan both say of their cases.
Document config_json(const suite::AxisValues& values, const suite::CaseConfig& typed);
Document dropped_json(const suite::Selection& selection);

// A report with no cases yet.
Document report_head(const suite::Selection& selection);
Document case_json(const run::CaseResult& result);
// Sets the summary, the exit status and whether it is complete, from its cases.
void sum_up(Document& report, bool strict);
void add_rankings(const std::vector<run::CaseResult>& results, Document& report);
std::string report_text(const Document& report);
// `text` as it would be read back from a report, where invalid UTF-8 has been replaced.
std::string as_in_json(const std::string& text);

std::string diff_json(const subject::Trace& first, const subject::Trace& second,
                      const verify::TraceDifference& difference);

}  // namespace optbench::report
