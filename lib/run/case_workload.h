// The weights, gradients and baselines of one case, and the layout that its steps share.
#pragma once

#include "lib/subject/drive/live_run.h"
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

}  // namespace optbench::suite
