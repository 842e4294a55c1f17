// The weights, gradients and baselines of one case, and the layout that its steps share.
#pragma once

#include "lib/subject/live_run.h"
#include "lib/suite/case.h"
#include "lib/suite/case_plan.h"
#include "lib/workload/networks.h"

namespace optbench::suite {

subject::RunLayout run_layout(const Case& test, std::vector<subject::TensorRecord> tensors,
                              const subject::Recipe& recipe, int threads);

workload::NetworkOptions network_options(const CaseConfig& config);

class CaseWorkload {
 public:
  // Both must outlive it.
  CaseWorkload(const Case& test, const subject::RunLayout& layout);

  subject::Workload view() { return {weights_, *gradients_, baselines_.get()}; }

 private:
  workload::Weights weights_;
  std::unique_ptr<workload::GradientSource> gradients_;
  std::unique_ptr<subject::TrainingBaselines> baselines_;
};

// Tells of each step's progress, from the thread that drives the run.
class ProgressObserver final : public subject::StepObserver {
 public:
  using Listener = std::function<void(int64_t step, double done)>;

  ProgressObserver(const subject::RunLayout& layout, Listener listener)
      : layout_(layout), listener_(std::move(listener)) {}

  void observe(const subject::StepHeader& header, const subject::StepSlice& slice) override {
    if (slice.thread == 0)
      tell(header, static_cast<double>(slice.index) / static_cast<double>(layout_.slices.size()));
  }
  void end_step(const subject::StepHeader& header) override { tell(header, 1); }

 private:
  void tell(const subject::StepHeader& header, double of_step) const {
    listener_(header.iteration, (static_cast<double>(header.iteration - 1) + of_step) /
                                    static_cast<double>(layout_.iterations));
  }

  const subject::RunLayout& layout_;
  Listener listener_;
};

}  // namespace optbench::suite
