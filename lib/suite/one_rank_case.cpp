#include "lib/suite/one_rank_case.h"

#include <fmt/format.h>

#include "lib/core/host.h"
#include "lib/core/ieee_mode.h"
#include "lib/core/version.h"
#include "lib/optim/state_layout.h"
#include "lib/subject/digest.h"
#include "lib/subject/metered_backend.h"
#include "lib/subject/one_rank_run.h"
#include "lib/suite/foreign_case.h"
#include "lib/suite/memory_budget.h"
#include "lib/suite/planting.h"

namespace optbench::suite {
namespace {

double state_bytes_per_element(const subject::RunLayout& layout) {
  double bytes = 0;
  for (const subject::TensorRecord& tensor : layout.tensors)
    bytes += static_cast<double>(optim::state_bytes(tensor.storage, tensor.length));
  return bytes / static_cast<double>(layout.elements);
}

}  // namespace

void run_one_rank_case(const Case& test, const RunOptions& options,
                       const ProgressObserver::Listener& progress, CaseResult& result) {
  const IeeeMode ieee;
  const CaseConfig& config = test.config;
  std::shared_ptr<subject::MeteredBackend> backend;
  if (!config.is_foreign()) {
    backend = std::make_shared<subject::MeteredBackend>(
        with_fault(options, config, 0).make_backend(config));
    result.resolved["backend"] = backend->describe().backend;
  }

  ThreadPool pool(config.threads > 0 ? config.threads : usable_cores());
  CasePlan plan = plan_case(config, *test.model, test.steps);

  require_memory(test, {available_memory(), backend ? backend->free_device_bytes() : std::nullopt});
  std::vector<std::string> warnings;
  std::unique_ptr<subject::Subject> foreign =
      backend ? nullptr : make_foreign_subject(test, options, pool.threads(), plan, warnings);
  const subject::RunLayout layout = run_layout(test, plan.tensors, plan.recipe, pool.threads());
  ProgressObserver progress_observer(layout, progress);
  std::vector<subject::StepObserver*> observers{&progress_observer};
  std::optional<subject::TraceWriter> trace;
  if (!result.trace.empty())
    observers.push_back(&trace.emplace(
        layout, result.trace, options.trace_steps,
        foreign ? foreign->describe().subject : fmt::format("optbench {}", version())));

  std::unique_ptr<subject::Subject> subject =
      foreign ? std::move(foreign) : subject::make_library_subject(backend, layout, plan.library);
  if (options.wrap_subject) subject = options.wrap_subject(std::move(subject));
  result.tested = subject->describe();
  result.resolved["backend"] = result.tested->backend;
  result.repro = command_for(test, result.resolved);
  result.resolved["threads"] = std::to_string(pool.threads());
  result.resolved["isa"] = result.tested->isa;

  CaseWorkload workload(test, layout);
  subject::OneRankRun steps(layout, plan.recipe, workload.view(), *subject, pool);
  if (backend) result.allocated_bytes = {backend->allocated()};
  result.findings = verify::verify(steps, config.checks, observers);
  result.findings.warnings.insert(result.findings.warnings.end(), warnings.begin(), warnings.end());
  // The order of a matrix product's sums depends on the machine, and so may another subject.
  if (config.grads && backend) result.digest = subject::state_digest(*subject, layout);
  result.state_bytes_per_element = state_bytes_per_element(layout);
  settle_verdict(result);
}

}  // namespace optbench::suite
