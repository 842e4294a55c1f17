#include "lib/run/case_workload.h"

#include "lib/reference/rounding.h"
#include "lib/subject/drive/replay.h"

namespace optbench::suite {

subject::RunLayout run_layout(const Case& test, std::vector<subject::TensorRecord> tensors,
                              const subject::Recipe& recipe, int threads) {
  const auto is_power_of_two = [](double value) { return reference::binade(value) == value; };
  // A mix-up of memory layouts can be named only in a tensor that one slice holds.
  subject::RunLayout layout(std::move(tensors), test.steps, threads,
                            test.config.is_foreign() ? subject::kLongSlice : 0);
  layout.is_foreign = test.config.is_foreign();
  layout.seed = test.config.seed;
  layout.microbatches = test.config.batching().microbatches;
  layout.loss_scale_is_exact =
      is_power_of_two(recipe.loss_scaling.scale) && is_power_of_two(recipe.loss_scaling.min_scale);
  return layout;
}

workload::NetworkOptions network_options(const CaseConfig& config) {
  const workload::Batching batching = config.batching();
  return {config.precision.fp8, config.seed, batching,
          config.has_ranks() || batching.microbatches > 1 || config.sequence_parallel,
          config.sequence_parallel};
}

CaseWorkload::CaseWorkload(const Case& test, const subject::RunLayout& layout)
    : weights_(*test.model, test.config.weights, test.config.seed) {
  const CaseConfig& config = test.config;
  if (config.replay) {
    gradients_ = config.replay->gradients(config.seed);
    return;
  }
  if (config.grads) {
    gradients_ = std::make_unique<workload::Gradients>(*test.model, *config.grads, config.seed,
                                                       test.steps, config.batching());
    return;
  }
  gradients_ = workload::make_network(config.model, network_options(config));
  baselines_ = std::make_unique<subject::TrainingBaselines>(layout, config.model,
                                                            network_options(config), weights_);
}

}  // namespace optbench::suite
