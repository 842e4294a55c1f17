#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lib/core/grouping_rules.h"
#include "lib/core/precision.h"
#include "lib/optim/distributed/options.h"
#include "lib/optim/distributed/sharded_state.h"
#include "lib/subject/recipe.h"
#include "lib/verify/verifier.h"
#include "lib/workload/gradients.h"
#include "lib/workload/weights.h"

namespace optbench::subject {
class Replay;
struct Fault;
}  // namespace optbench::subject

namespace optbench::suite {

using Patterns = std::vector<NamePattern>;

// A schedule as it is asked for, before the run's length is known. Counts of 0 are "auto".
struct ScheduleRequest {
  Schedule schedule;
  std::optional<double> warmup_fraction;
  // One value for each cycle, or one for all.
  std::vector<double> cycle_lengths;
  std::vector<double> cycle_warm_ups;
  std::vector<double> cycle_starts;
  std::vector<double> cycle_maxima;
  std::vector<double> cycle_minima;
  std::optional<double> start_weight_decay;
  std::optional<double> end_weight_decay;
  WeightDecayStyle weight_decay_style{};
};

enum class CheckpointKind : uint8_t { automatic, none, file, state_dict };

// One value of every axis, typed. The axis table fills it in, and holds the defaults.
struct CaseConfig {
  Hyperparameters hyperparameters;
  double min_lr = 0;
  double clip_grad = 0;
  bool skips_non_finite = true;  // no axis; only bench turns it off
  Patterns sgd_params;
  GroupingRules rules;  // but for its two conditions, which are the next two patterns
  Patterns no_weight_decay_cond;
  Patterns scale_lr_cond;
  Patterns frozen_params;
  ScheduleRequest schedule;
  LossScaling loss_scaling;
  double initial_loss_scale = 0;
  Precision precision;
  bool fp8_param_gather = false;
  std::string model;
  int64_t layers = 0;  // 0: all
  workload::WeightPattern weights{};
  std::optional<workload::GradientPattern> grads;  // empty: backprop
  std::string trace;  // the folder of recorded gradients, and below, what it holds
  std::shared_ptr<const subject::Replay> replay;
  Patterns missing_grads;
  bool set_to_none = true;
  subject::Reload reload{};
  CheckpointKind checkpoint{};
  int64_t steps = 0;  // 0: auto
  uint64_t seed = 0;
  int view_offset = 0;
  comm::Mesh mesh;
  optim::DistributedOptions distributed;  // its microbatches are 0 until "auto" is resolved
  bool sequence_parallel = false;
  optim::ShardingType sharding_type{};
  std::optional<comm::Mesh> reshard_to;

  std::string subject;
  subject::Variants variants;
  std::string memory_format;
  std::string restart_memory_format;
  const subject::Fault* fault = nullptr;

  verify::CheckSelection checks;
  bool low_memory = false;
  // Under low_memory `checks` lacks drift, whose FP32 run would not fit; a probe then judges it.
  bool drift_on_probe_only = false;
  std::string backend;
  int threads = 0;  // 0: all
  std::string isa;  // empty: the best

  // Whether it takes the distributed optimizer, and how many ranks the larger of its layouts has.
  bool has_ranks() const { return mesh.world() > 1 || distributed.sharded || reshard_to; }
  int ranks() const { return std::max(mesh.world(), reshard_to.value_or(mesh).world()); }
  int fewest_microbatches() const;
  workload::Batching batching() const;
  // Whether a check is selected, and has something to judge in such a case.
  bool applies(std::string_view check) const;

  bool scales_loss() const { return loss_scaling.dynamic || loss_scaling.scale != 1; }
  bool is_foreign() const { return subject != "optbench"; }
  // Whether that is the rule of the main optimizer, or of the one that --sgd-params chains to it.
  bool uses(Algorithm rule) const {
    return rule == hyperparameters.algorithm || (rule == Algorithm::sgd && !sgd_params.empty());
  }
  // Of a tensor that takes the main optimizer and is not cast to FP8.
  Storage usual_storage() const { return storage_of(precision, hyperparameters); }
};

}  // namespace optbench::suite
