#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/core/grouping_rules.h"
#include "lib/core/precision.h"
#include "lib/optim/distributed/options.h"
#include "lib/optim/distributed/sharded_state.h"
#include "lib/optim/options.h"
#include "lib/subject/foreign_subject.h"
#include "lib/verify/check_table.h"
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
  int64_t weight_decay_steps = 0;  // 0: the whole run
};

enum class CheckpointKind : uint8_t { automatic, none, file, state_dict };

// Gives the tensors of some names another rule than --optimizer's.
struct RuleChoice {
  NamePattern pattern;
  Algorithm algorithm;
  const char* flag = "--optimizer-for";  // that asked for it
};

// One value of every axis, typed. The axis table fills it in, and holds the defaults.
struct CaseConfig {
  Hyperparameters hyperparameters;  // of --optimizer's rule
  // The fields of each rule. Rules share places such as beta1, so one Hyperparameters cannot hold
  // all.
  std::map<Algorithm, Hyperparameters> rule_fields;
  double min_lr = 0;
  double clip_grad = 0;
  bool skips_non_finite = true;          // no axis; only bench turns it off
  std::vector<RuleChoice> rule_choices;  // the first match wins
  Algorithm
      scalar_optimizer{};  // for what is no hidden matrix, where --optimizer's rule takes matrices
  bool splits_qkv = true;
  kernels::Gemm gemm{};
  optim::TpMode muon_tp_mode{};
  GroupingRules rules;  // the plan fills in its two conditions, from the next two lists
  Patterns no_weight_decay_cond;
  Patterns scale_lr_cond;
  Patterns frozen_params;
  ScheduleRequest schedule;
  LossScaling loss_scaling;
  double initial_loss_scale = 0;
  Precision precision;
  Patterns fp32_state;        // the tensors whose state stays in fp32, whatever `precision` says
  bool fp32_vectors = false;  // so does that of each tensor with fewer than two dimensions
  bool fp8_param_gather = false;
  std::string model;
  int64_t layers = 0;  // 0: all
  workload::WeightPattern weights{};
  std::optional<workload::GradientPattern> grads;  // empty: backprop
  std::string trace;                               // the folder that --grads names, if it names one
  std::shared_ptr<const subject::Replay> replay;   // the gradients that were read from that folder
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
  std::string backend;
  int threads = 0;  // 0: all
  std::string isa;  // empty: the best

  // Whether the case runs the distributed optimizer, even if on one rank.
  bool has_ranks() const { return mesh.world() > 1 || distributed.sharded || reshard_to; }
  // The size of the larger of its two layouts, before and after resharding.
  int ranks() const { return std::max(mesh.world(), reshard_to.value_or(mesh).world()); }
  int fewest_microbatches() const;
  workload::Batching batching() const;
  // What the axes alone tell of a run. Its rig knows more, such as a subject's own formats.
  verify::RunFacts facts() const;
  bool runs(std::string_view check) const {
    return verify::check_named(check).runs(checks, facts());
  }

  bool scales_loss() const { return loss_scaling.dynamic || loss_scaling.scale != 1; }
  subject::Promises promises() const;
  // Why the library's Muon cannot have the reference's bits in this case; empty if it has them.
  std::string_view inexact_products() const;
  // Only the library can be given ranks, FP8 parameters and a back end of optbench's.
  bool tests_library() const { return subject == subject::kLibrarySubject; }
  bool has_scalar_optimizer() const { return rule_of(hyperparameters).reach == Reach::matrix; }
  // The rules that the case may give a tensor, each once, and --optimizer's first.
  std::vector<Algorithm> algorithms() const;
  bool uses(Algorithm rule) const;
  Algorithm algorithm_for(const workload::TensorSpec& tensor) const;
  bool keeps_fp32_state(const workload::TensorSpec& tensor) const;
  // The rule's own fields, with the lr, weight decay and sign that all rules share.
  Hyperparameters settings_of(Algorithm rule) const;
  // For each of algorithms(), the storage of a tensor that is not cast to FP8 or kept in fp32.
  std::vector<Storage> storages() const;
  // The storage of a tensor that takes the main optimizer and is not cast to FP8.
  Storage usual_storage() const { return storage_of(precision, hyperparameters); }
};

}  // namespace optbench::suite
