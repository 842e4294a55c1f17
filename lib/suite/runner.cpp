#include "lib/suite/runner.h"

#include <fmt/format.h>

#include <chrono>

#include "lib/core/errors.h"
#include "lib/core/host.h"
#include "lib/core/ieee_mode.h"
#include "lib/core/text.h"
#include "lib/core/version.h"
#include "lib/optim/state_layout.h"
#include "lib/reference/rounding.h"
#include "lib/subject/digest.h"
#include "lib/subject/library_subject.h"
#include "lib/subject/live_run.h"
#include "lib/subject/trace_format.h"
#include "lib/suite/case_plan.h"
#include "lib/suite/memory_budget.h"
#include "lib/workload/networks.h"

namespace optbench::suite {
namespace {

namespace fs = std::filesystem;

class ProgressObserver final : public subject::StepObserver {
 public:
  ProgressObserver(const subject::RunLayout& layout, ResultSink& sink)
      : layout_(layout), sink_(sink) {}

  void observe(const subject::StepHeader& header, const subject::StepSlice& slice) override {
    if (slice.thread != 0) return;
    const double of_step =
        static_cast<double>(slice.index) / static_cast<double>(layout_.slices.size());
    sink_.progress(header.iteration, (static_cast<double>(header.iteration - 1) + of_step) /
                                         static_cast<double>(layout_.iterations));
  }

 private:
  const subject::RunLayout& layout_;
  ResultSink& sink_;
};

double state_bytes_per_element(const subject::RunLayout& layout) {
  double bytes = 0;
  for (const subject::TensorRecord& tensor : layout.tensors)
    bytes += static_cast<double>(optim::state_bytes(tensor.storage, tensor.length));
  return bytes / static_cast<double>(layout.elements);
}

bool is_power_of_two(double value) { return reference::binade(value) == value; }

verify::Findings drive(const Case& test, const subject::RunLayout& layout,
                       const subject::Recipe& recipe, subject::Subject& subject, ThreadPool& pool,
                       const std::vector<subject::StepObserver*>& observers) {
  const CaseConfig& config = test.config;
  const workload::Weights weights(*test.model, config.weights, config.seed);
  std::unique_ptr<workload::GradientSource> gradients;
  std::unique_ptr<subject::TrainingBaselines> baselines;
  if (config.grads) {
    gradients =
        std::make_unique<workload::Gradients>(*test.model, *config.grads, config.seed, test.steps);
  } else {
    gradients = workload::make_network(config.model, config.precision.fp8, config.seed);
    baselines = std::make_unique<subject::TrainingBaselines>(layout, config.model,
                                                             config.precision.fp8, weights);
  }
  subject::LiveRun run(layout, recipe, {weights, *gradients, baselines.get()}, subject, pool);
  return verify::verify(run, config.checks, observers);
}

void execute(const Case& test, const RunOptions& options, ResultSink& sink, CaseResult& result) {
  const IeeeMode ieee;
  const CaseConfig& config = test.config;
  const std::shared_ptr<backend::Backend> backend = options.make_backend(config);
  result.resolved["backend"] = backend->describe().backend;
  require_memory(test, {available_memory(), backend->free_device_bytes()});

  ThreadPool pool(config.threads > 0 ? config.threads : usable_cores());
  CasePlan plan = plan_case(config, *test.model, test.steps);
  subject::RunLayout layout(std::move(plan.tensors), test.steps, pool.threads());
  layout.seed = config.seed;
  const LossScaling& scaling = plan.recipe.loss_scaling;
  layout.loss_scale_is_exact = is_power_of_two(scaling.scale) && is_power_of_two(scaling.min_scale);
  ProgressObserver progress(layout, sink);
  std::vector<subject::StepObserver*> observers{&progress};
  std::optional<subject::TraceWriter> trace;
  if (!result.trace.empty()) {
    observers.push_back(&trace.emplace(layout, result.trace, options.trace_steps,
                                       fmt::format("optbench {}", version())));
  }

  std::unique_ptr<subject::Subject> subject =
      subject::make_library_subject(backend, layout, plan.library);
  if (options.wrap_subject) subject = options.wrap_subject(std::move(subject));
  result.tested = subject->describe();
  result.repro = command_for(test, result.resolved);
  result.resolved["threads"] = std::to_string(pool.threads());
  result.resolved["isa"] = result.tested->isa;

  result.findings = drive(test, layout, plan.recipe, *subject, pool, observers);
  // The order of a matrix product's sums depends on the machine.
  if (config.grads) result.digest = subject::state_digest(*subject, layout);
  result.state_bytes_per_element = state_bytes_per_element(layout);
  settle_verdict(result);
}

fs::path trace_folder(const RunOptions& options, size_t index, size_t count) {
  if (options.trace.empty() || count == 1) return options.trace;
  return options.trace / fmt::format("case-{:04}", index + 1);
}

void require_recordable(const std::vector<Case>& cases, const RunOptions& options) {
  for (size_t index = 0; !options.trace.empty() && index < cases.size(); ++index) {
    const fs::path folder = trace_folder(options, index, cases.size());
    std::error_code ignored;
    if (fs::exists(options.trace, ignored) && !fs::is_directory(options.trace, ignored)) {
      throw InputError(fmt::format("--trace: {} is not a folder", quote(options.trace.string())));
    }
    if (!subject::trace_files(folder).empty()) {
      throw InputError(fmt::format("--trace: {} already holds a trace, which is never overwritten",
                                   quote(folder.string())));
    }
    if (options.trace_steps.count_up_to(cases[index].steps) == 0) {
      throw InputError(fmt::format("--trace-steps: {} has only {}", printable(cases[index].id),
                                   counted(cases[index].steps, "step")));
    }
  }
}

}  // namespace

std::vector<CaseResult> run_cases(const std::vector<Case>& cases, const RunOptions& options,
                                  ResultSink& sink) {
  require_recordable(cases, options);
  std::vector<CaseResult> results;
  for (const Case& test : cases) {
    const auto start = std::chrono::steady_clock::now();
    sink.start_case(test);
    CaseResult result;
    result.test = &test;
    result.resolved = test.values;
    result.resolved["steps"] = std::to_string(test.steps);
    result.repro = command_for(test, result.resolved);
    result.trace = trace_folder(options, results.size(), cases.size());
    try {
      execute(test, options, sink, result);
    } catch (const std::bad_alloc&) {
      result.status = Status::error;
      result.reason = "out of memory";
    } catch (const std::exception& error) {
      result.status = Status::error;
      result.reason = error.what();
    }
    result.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    sink.finish_case(results.emplace_back(std::move(result)));
  }
  return results;
}

}  // namespace optbench::suite
