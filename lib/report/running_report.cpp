#include "lib/report/running_report.h"

#include "lib/core/errors.h"
#include "lib/report/json_report.h"

namespace optbench::report {

RunningReport::RunningReport(const Environment& environment, const suite::Selection& selection,
                             const Destination& destination, suite::ResultSink& next)
    : environment_(environment), selection_(selection), destination_(destination), next_(next) {
  write();
}

void RunningReport::finish_case(const suite::CaseResult& result) {
  finished_.push_back(result);
  if (finished_.size() < selection_.cases.size()) write();
  next_.finish_case(result);
}

void RunningReport::write() const {
  if (!destination_.is_replaceable()) return;
  std::vector<suite::CaseResult> results = finished_;
  suite::add_unfinished(selection_.cases, "the run ended before this case did", results);
  try {
    destination_.write(json_report(environment_, selection_, results,
                                   exit_status(suite::Summary(results), false)));
  } catch (const ResourceError&) {
    // The last write will say so, if the cause lasts.
  }
}

}  // namespace optbench::report
