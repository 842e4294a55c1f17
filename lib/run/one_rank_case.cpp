#include "lib/run/one_rank_case.h"

#include "lib/core/host/host.h"
#include "lib/core/host/ieee_mode.h"
#include "lib/optim/state_layout.h"
#include "lib/run/case_workload.h"
#include "lib/run/foreign_case.h"
#include "lib/run/memory_budget.h"
#include "lib/run/planting.h"
#include "lib/subject/digest.h"
#include "lib/subject/drive/one_rank_run.h"
#include "lib/subject/metered_backend.h"
#include "lib/suite/case_plan.h"

namespace optbench::suite {
namespace {

double state_bytes_per_element(const subject::RunLayout& layout) {
  double bytes = 0;
  for (const subject::TensorRecord& tensor : layout.tensors)
    bytes += static_cast<double>(optim::state_bytes(tensor.storage, tensor.length));
  return bytes / static_cast<double>(layout.elements);
}

int threads_for(const CaseConfig& config) {
  return config.threads > 0 ? config.threads : usable_cores();
}

std::unique_ptr<subject::Subject> wrapped(std::unique_ptr<subject::Subject> subject,
                                          const RunOptions& options) {
  return options.wrap_subject ? options.wrap_subject(std::move(subject)) : std::move(subject);
}

void run_library_case(const Case& test, const RunOptions& options, const ProgressListener& progress,
                      CaseResult& result) {
  const CaseConfig& config = test.config;
  const auto backend = std::make_shared<subject::MeteredBackend>(
      with_fault(options, config, 0).make_backend(config));
  result.resolved["backend"] = backend->describe().backend;
  ThreadPool pool(threads_for(config));
  const CasePlan plan = plan_case(config, *test.model, test.steps);
  require_memory(test, {available_memory(), backend->free_device_bytes()});
  const subject::RunLayout layout = run_layout(test, plan.tensors, plan.recipe, pool.threads());
  const auto subject =
      wrapped(subject::make_library_subject(backend, layout, plan.library), options);
  note_subject(subject->describe(), pool.threads(), result);

  CaseWorkload workload(test, layout);
  subject::OneRankRun steps(layout, plan.recipe, workload.view(), *subject, pool);
  result.allocated_bytes = {backend->allocated()};
  judge_steps(steps, options, progress, result);
  // The order of a matrix product's sums depends on the machine.
  if (config.grads) result.digest = subject::state_digest(*subject, layout);
  result.state_bytes_per_element = state_bytes_per_element(layout);
}

// It gets no digest, since its bits may depend on the machine.
void run_foreign_case(const Case& test, const RunOptions& options, const ProgressListener& progress,
                      CaseResult& result) {
  ThreadPool pool(threads_for(test.config));
  CasePlan plan = plan_case(test.config, *test.model, test.steps);
  require_memory(test, {available_memory(), std::nullopt});
  std::vector<std::string> warnings;
  const auto subject =
      wrapped(make_foreign_subject(test, options, pool.threads(), plan, warnings), options);
  note_subject(subject->describe(), pool.threads(), result);

  const subject::RunLayout layout = run_layout(test, plan.tensors, plan.recipe, pool.threads());
  CaseWorkload workload(test, layout);
  subject::OneRankRun steps(layout, plan.recipe, workload.view(), *subject, pool);
  judge_steps(steps, options, progress, result);
  result.findings.warnings.insert(result.findings.warnings.end(), warnings.begin(), warnings.end());
  result.state_bytes_per_element = state_bytes_per_element(layout);
}

}  // namespace

void run_one_rank_case(const Case& test, const RunOptions& options,
                       const ProgressListener& progress, CaseResult& result) {
  const IeeeMode ieee;
  (test.config.is_foreign() ? run_foreign_case : run_library_case)(test, options, progress, result);
}

}  // namespace optbench::suite
