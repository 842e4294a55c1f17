#include "lib/run/checkpoint_case.h"

#include "lib/comm/timeout_budget.h"
#include "lib/core/host/ieee_mode.h"
#include "lib/run/trace_case.h"
#include "lib/subject/checkpoint/open_checkpoint.h"
#include "lib/verify/checkpoint/health.h"

namespace optbench::run {

Case case_of_checkpoint(const std::string& place) {
  Case test;
  test.suite = "check";
  test.id = place;
  return test;
}

CaseResult check_checkpoint(const Case& test, subject::PythonReader& reader,
                            const verify::Allowances& allowances, const std::string& flags,
                            ThreadPool& pool) {
  const comm::Clock::time_point start = comm::Clock::now();
  const IeeeMode ieee;
  const std::unique_ptr<subject::Checkpoint> checkpoint = subject::open_checkpoint(test.id, reader);
  CaseResult result;
  result.test = &test;
  result.repro = check_command(test.id, flags);
  result.tested = {checkpoint->index().kind, "checkpoint", "unknown", "unknown", "none"};
  result.checkpoint = std::make_shared<verify::CheckpointHealth>(
      verify::check_health(*checkpoint, allowances, pool, result.findings));
  status_from_checks(result);
  result.seconds = comm::Seconds(comm::Clock::now() - start).count();
  return result;
}

}  // namespace optbench::run
