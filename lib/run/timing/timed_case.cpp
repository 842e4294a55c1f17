#include "lib/run/timing/timed_case.h"

#include "lib/bench/memory_gauge.h"
#include "lib/core/host/host.h"
#include "lib/core/host/ieee_mode.h"
#include "lib/run/case_workload.h"
#include "lib/run/foreign_case.h"
#include "lib/subject/drive/one_rank_run.h"

namespace optbench::suite {
namespace {

class TimedSubject final : public TimedCase {
 public:
  TimedSubject(const Case& test, const RunOptions& options) : plan_(plan_timed_case(test)) {
    const IeeeMode ieee;
    const CaseConfig& config = test.config;
    setup.threads = config.threads > 0 ? config.threads : usable_cores();
    const std::shared_ptr<backend::Backend> backend =
        config.is_foreign() ? nullptr : options.make_backend(config);
    const bench::MemoryGauge gauge(backend.get());
    if (std::vector<std::string> said_already; !backend)
      subject_ = make_foreign_subject(test, options, setup.threads, plan_, said_already, true);
    const subject::RunLayout& layout =
        layout_.emplace(run_layout(test, plan_.tensors, plan_.recipe, setup.threads));
    if (backend) subject_ = subject::make_library_subject(backend, layout, plan_.library);
    if (options.wrap_subject) subject_ = options.wrap_subject(std::move(subject_));
    setup.backend = subject_->describe().backend;
    take_first_step(test, layout);

    subject::MemoryUse& memory = setup.timing.memory;
    memory.peak = gauge.peak_during([&] {
      for (int count = 0; count < kWarmUpSteps; ++count) TimedSubject::step();
    });
    memory = subject_->memory_elsewhere().value_or(memory);
  }

  subject::StepTimes step() override {
    const std::optional<subject::StepTimes> times = subject_->repeat_step();
    if (!times) throw subject::Unsupported("it has no repeat_step, so it cannot be timed");
    return *times;
  }

  std::vector<float> sample_state() override {
    const subject::TensorRecord& tensor = layout_.value().tensors[sampled_];
    return sample_of(*subject_, sampled_, tensor.storage, tensor.length);
  }

 private:
  // It leaves the subject with the gradients that every later step takes.
  void take_first_step(const Case& test, const subject::RunLayout& layout) {
    ThreadPool pool(setup.threads);
    CaseWorkload workload(test, layout);
    subject::OneRankRun run(layout, plan_.recipe, workload.view(), *subject_, pool);
    const subject::StepHeader& header = *run.next();
    optim::RankCost cost;
    int64_t longest = 0;
    for (size_t index = 0; index < layout.tensors.size(); ++index) {
      const subject::TensorRecord& tensor = layout.tensors[index];
      subject::add_library_bytes(tensor.storage, tensor.shape, test.config.view_offset, cost);
      if (header.steps[index] == 0) continue;
      setup.traffic.add_tensor(tensor.storage, tensor.length, test.config.skips_non_finite);
      setup.timing.elements += tensor.length;
      if (tensor.length > longest) sampled_ = index;
      longest = std::max(longest, tensor.length);
    }
    setup.timing.bytes_moved = setup.traffic.bytes();
    setup.timing.memory.resting = cost.resting();
  }

  CasePlan plan_;
  std::optional<subject::RunLayout> layout_;
  std::unique_ptr<subject::Subject> subject_;
  size_t sampled_ = 0;
};

}  // namespace

CasePlan plan_timed_case(const Case& test) {
  CasePlan plan = plan_case(test.config, *test.model, test.steps);
  plan.library.options.step.schedule = plan.recipe.schedule = {};
  plan.recipe.intermittent.assign(plan.tensors.size(), false);
  plan.recipe.resumes = false;
  plan.recipe.low_memory = true;  // nothing is checked, so no copy of the state is kept
  return plan;
}

std::vector<float> sample_of(const subject::StateReader& state, size_t tensor,
                             const Storage& storage, int64_t length) {
  const auto count = static_cast<size_t>(std::min<int64_t>(length, 4096));
  std::vector<float> values;
  for (const Slot slot : kSlots) {
    if (!storage.has(slot)) continue;
    values.resize(values.size() + count);
    state.read_state(tensor, slot, 0, std::span(values).last(count));
  }
  return values;
}

std::unique_ptr<TimedCase> make_timed_case(const Case& test, const RunOptions& options) {
  return std::make_unique<TimedSubject>(test, options);
}

}  // namespace optbench::suite
