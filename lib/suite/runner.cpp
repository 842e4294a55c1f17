#include "lib/suite/runner.h"

#include <fmt/format.h>

#include <chrono>

#include "lib/core/errors.h"
#include "lib/core/host.h"
#include "lib/core/ieee_mode.h"
#include "lib/core/text.h"
#include "lib/core/version.h"
#include "lib/subject/digest.h"
#include "lib/subject/library_subject.h"
#include "lib/subject/live_run.h"
#include "lib/subject/trace_format.h"
#include "lib/suite/memory_budget.h"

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

struct Grouping {
  std::vector<Hyperparameters> groups;
  std::vector<subject::TensorRecord> tensors;
};

// Megatron's rule: biases and one-dimensional tensors are not decayed.
Grouping group_tensors(const Case& test) {
  Grouping grouping{{test.config.hyperparameters, test.config.hyperparameters}, {}};
  grouping.groups[1].weight_decay = 0;
  const Storage storage = storage_of(test.config.precision);
  for (const workload::TensorSpec& tensor : test.model->tensors) {
    const bool decays =
        tensor.flattened || (tensor.shape.size() != 1 && !tensor.name.ends_with(".bias"));
    grouping.tensors.push_back({tensor.name, tensor.shape, storage, decays ? 0U : 1U});
  }
  return grouping;
}

double state_bytes_per_element(const Case& test) {
  double bytes = 0;
  for (const workload::TensorSpec& tensor : test.model->tensors) {
    bytes +=
        static_cast<double>(optim::state_bytes(test.config.precision, element_count(tensor.shape)));
  }
  return bytes / static_cast<double>(test.model->elements());
}

void execute(const Case& test, const RunOptions& options, ResultSink& sink, CaseResult& result) {
  const IeeeMode ieee;
  const CaseConfig& config = test.config;
  const std::shared_ptr<backend::Backend> backend = options.make_backend(config);
  result.resolved["backend"] = backend->describe().backend;
  require_memory(test, {available_memory(), backend->free_device_bytes()});

  ThreadPool pool(config.threads > 0 ? config.threads : usable_cores());
  Grouping grouping = group_tensors(test);
  subject::RunLayout layout(std::move(grouping.tensors), test.steps, pool.threads());
  layout.seed = config.seed;
  ProgressObserver progress(layout, sink);
  std::vector<subject::StepObserver*> observers{&progress};
  std::optional<subject::TraceWriter> trace;
  if (!result.trace.empty()) {
    observers.push_back(&trace.emplace(layout, result.trace, options.trace_steps,
                                       fmt::format("optbench {}", version())));
  }

  std::unique_ptr<subject::Subject> subject = subject::make_library_subject(
      backend, layout,
      {grouping.groups,
       {.formats = config.precision.state, .max_grad_norm = config.clip_grad, .seed = config.seed},
       config.view_offset});
  if (options.wrap_subject) subject = options.wrap_subject(std::move(subject));
  result.tested = subject->describe();
  result.repro = command_for(test, result.resolved);
  result.resolved["threads"] = std::to_string(pool.threads());
  result.resolved["isa"] = result.tested->isa;

  const workload::Weights weights(*test.model, config.weights, config.seed);
  const workload::Gradients gradients(*test.model, config.grads, config.seed, test.steps);
  subject::LiveRun run(layout, {grouping.groups, config.clip_grad, config.low_memory}, weights,
                       gradients, *subject, pool);
  result.findings = verify::verify(run, config.checks, observers);
  result.digest = subject::state_digest(*subject, layout);
  result.state_bytes_per_element = state_bytes_per_element(test);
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
