// The two runs that a trained workload's loss is compared with.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lib/step/step.h"
#include "lib/subject/run_settings.h"
#include "lib/workload/gradient_source.h"
#include "lib/workload/networks.h"
#include "lib/workload/weights.h"

namespace optbench::subject {

class TrainingBaselines {
 public:
  // The unquantised run is never cut into chunks or microbatches, so it also checks that cutting.
  TrainingBaselines(const RunLayout& layout, const std::string& model,
                    const workload::NetworkOptions& options, const workload::Weights& weights);

  // The losses on this iteration's batch. The unquantised run then takes the step that the header
  // describes, from its own gradients; withheld tensors get zeros in their place.
  OtherLosses advance(const StepHeader& header, const RunSettings& recipe);

 private:
  const RunLayout& layout_;
  std::unique_ptr<workload::GradientSource> network_;
  std::vector<reference::StoredState> states_;  // one per tensor, all in fp32
  double first_fp32_state_loss_ = 0;
};

}  // namespace optbench::subject
