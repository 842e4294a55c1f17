#include "lib/suite/case_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/optim/muon.h"
#include "lib/reference/grouping.h"
#include "lib/subject/python/python_subject.h"

namespace optbench::suite {
namespace {

using workload::Model;
using workload::TensorSpec;

// Past this, a second optimizer and a checkpoint file are too much to spend unasked.
constexpr int64_t kMostElementsToResume = 1 << 24;

std::vector<Cycle> cycles_of(const ScheduleRequest& request, int64_t steps) {
  const size_t count = request.cycle_lengths.size();
  const auto at = [&](const std::vector<double>& list, size_t index) {
    if (list.size() != 1 && list.size() != count)
      throw InputError("each list of a lambda schedule needs one value, or one for each cycle");
    return list[list.size() == 1 ? 0 : index];
  };
  std::vector<Cycle> cycles;
  double total = 0;
  for (size_t index = 0; index < count; ++index) {
    total += request.cycle_lengths[index];
    cycles.push_back({static_cast<int64_t>(request.cycle_lengths[index]),
                      static_cast<int64_t>(at(request.cycle_warm_ups, index)),
                      at(request.cycle_starts, index), at(request.cycle_maxima, index),
                      at(request.cycle_minima, index)});
  }
  if (total < static_cast<double>(steps - 1))
    throw InputError("the cycles end before the run does");
  return cycles;
}

Schedule schedule_of(const CaseConfig& config, int64_t steps) {
  const ScheduleRequest& request = config.schedule;
  Schedule schedule = request.schedule;
  if (schedule.decay_steps == 0) schedule.decay_steps = steps;
  if (schedule.wsd_steps == 0) schedule.wsd_steps = ceil_div(schedule.decay_steps, 5);
  if (request.warmup_fraction) {
    if (schedule.warmup_steps > 0)
      throw InputError("give --lr-warmup-iters or --lr-warmup-fraction, not both");
    schedule.warmup_steps =
        std::llround(*request.warmup_fraction * static_cast<double>(schedule.decay_steps));
  }
  if (schedule.is_cyclic()) schedule.cycles = cycles_of(request, steps);
  if (request.start_weight_decay || request.end_weight_decay) {
    const double usual = config.hyperparameters.weight_decay;
    schedule.weight_decay = {request.weight_decay_style, request.start_weight_decay.value_or(usual),
                             request.end_weight_decay.value_or(usual),
                             request.weight_decay_steps > 0 ? request.weight_decay_steps : steps};
  }
  validate(schedule);
  return schedule;
}

// True also of a schedule that has none.
bool reaches_decay(const Schedule& schedule, int64_t steps) {
  const int64_t last = steps - 1;
  if (schedule.style == LrStyle::constant) return true;
  if (schedule.is_cyclic()) return last > schedule.cycles.front().warm_up;
  return last > (schedule.style == LrStyle::wsd ? schedule.decay_steps - schedule.wsd_steps
                                                : schedule.warmup_steps);
}

TensorCondition condition_of(const Patterns& patterns) {
  if (patterns.empty()) return nullptr;
  return [patterns](const std::string& name, const Shape& /*shape*/) {
    return matches_any(patterns, name);
  };
}

subject::LibrarySetup library_setup(const CaseConfig& config, const subject::RunSettings& recipe) {
  subject::LibrarySetup setup;
  for (const Algorithm rule : config.algorithms())
    setup.members.push_back({config.settings_of(rule), config.min_lr});
  setup.rules = config.rules;
  setup.rules.no_weight_decay_cond = condition_of(config.no_weight_decay_cond);
  setup.rules.scale_lr_cond = condition_of(config.scale_lr_cond);
  setup.options = {.formats = config.precision.state,
                   .step = {.max_grad_norm = recipe.max_norm,
                            .skip_non_finite = config.skips_non_finite,
                            .loss_scaling = recipe.loss_scaling,
                            .schedule = recipe.schedule},
                   .fp8 = config.precision.fp8,
                   .seed = config.seed,
                   .gemm = config.gemm,
                   .muon_tp_mode = config.muon_tp_mode};
  setup.view_offset = config.view_offset;
  setup.set_to_none = config.set_to_none;
  setup.resumes_from_file = config.checkpoint != CheckpointKind::state_dict;
  return setup;
}

subject::RunSettings recipe_of(const CaseConfig& config, const Model& model, int64_t steps) {
  subject::RunSettings recipe;
  recipe.max_norm = config.clip_grad;
  recipe.loss_scaling = config.loss_scaling;
  if (recipe.loss_scaling.dynamic) recipe.loss_scaling.scale = config.initial_loss_scale;
  validate(recipe.loss_scaling);
  recipe.schedule = schedule_of(config, steps);
  recipe.keeps_gradients = !config.set_to_none;
  recipe.reload = config.reload;
  recipe.variants = config.variants;
  const bool affordable = config.checkpoint != CheckpointKind::automatic || config.reshard_to ||
                          model.elements() <= kMostElementsToResume;
  recipe.resumes = config.checks.names.contains("resume") &&
                   config.checkpoint != CheckpointKind::none && affordable;
  return recipe;
}

bool is_power_of_two(int count) { return std::has_single_bit(static_cast<unsigned>(count)); }

int tree_depth(int leaves) {
  return static_cast<int>(std::bit_width(static_cast<unsigned>(leaves - 1)));
}

void note_inexact_sums(const CaseConfig& config, subject::Topology& topology) {
  const comm::Mesh& mesh = topology.partition.mesh();
  const int data = mesh.size(comm::GroupKind::dp_cp);
  const int partial = topology.partition.sums_any_over_tp() ? mesh.tp : 1;
  const int tied = mesh.pp > 1 ? 2 : 1;
  const bool is_native = config.distributed.reduce == optim::ReduceOrder::native;
  const bool has_row_parts = !config.grads && config.sequence_parallel;
  std::vector<std::string>& reasons = topology.inexact_because;
  if (is_native && data * partial * tied > 1)
    reasons.emplace_back("--reduce native sums in the communicator's order");
  if (!is_power_of_two(data))
    reasons.push_back(fmt::format("dp x cp is {}, which is no power of two", data));
  if (!is_power_of_two(partial))
    reasons.push_back(
        fmt::format("gradients are summed over tp {}, which is no power of two", partial));
  if (has_row_parts && data > 1)
    reasons.emplace_back("a network's tokens are cut by both dp and sequence parallelism");
  if (reasons.empty()) return;

  // A leaf meets the additions of its rank's own tree, and then those of the ranks' tree. A native
  // sum may be a chain, with one addition for each other rank.
  // Adding a zero is exact, and of a synthetic microbatch's parts only one is not zero.
  const int microbatches = config.batching().microbatches;
  const int terms = microbatches * (has_row_parts ? workload::kSequenceParts : 1);
  const int outer = std::max(partial, tied);
  const int among_ranks = is_native ? data - 1 + outer - 1 : tree_depth(data) + tree_depth(outer);
  topology.summation_depth =
      std::min(terms - 1, tree_depth(microbatches * workload::kSequenceParts) + among_ranks);
}

// How the case is split over the ranks of `mesh`. Throws InputError, naming what does not divide or
// go together.
subject::Topology plan_topology(const CaseConfig& config, const workload::Model& model,
                                const comm::Mesh& mesh) {
  subject::Topology topology{workload::Partition(model, mesh, config.sequence_parallel),
                             config.distributed};
  const int microbatches = topology.options.microbatches = config.batching().microbatches;
  if (const int data = mesh.size(comm::GroupKind::dp_cp); microbatches < data)
    throw InputError(fmt::format(
        "--microbatches {} cannot be divided among the {} ranks of dp x cp", microbatches, data));
  if (!config.grads && topology.partition.splits_any() && workload::kSequenceParts % mesh.tp != 0)
    throw InputError(fmt::format("tp {} does not divide the {} chunks of the network", mesh.tp,
                                 workload::kSequenceParts));
  note_inexact_sums(config, topology);
  if (config.low_memory && topology.summation_depth)
    throw InputError("--low-memory cannot replay gradients whose sum is not the fixed tree's");
  return topology;
}

// The matrices of a logical tensor where each tp rank's block is one. Throws InputError.
MatrixLayout blockwise_matrices(const optim::TensorShare& share) {
  MatrixLayout layout = share.matrices;
  const int64_t stride = share.shard.elements.stride;
  if (share.shard.cuts_columns && layout.columns == layout.column_blocks * stride) {
    layout.column_blocks *= share.tp_ranks;
  } else if (!share.shard.cuts_columns && stride == element_count(share.shape)) {
    layout.count = share.tp_ranks;
    layout.rows /= share.tp_ranks;
  } else {
    throw InputError(
        fmt::format("--muon-tp-mode blockwise can be checked only with Q, K and V split, since a "
                    "rank's part of {} is not one block",
                    quote(share.name)));
  }
  return layout;
}

class Planner {
 public:
  Planner(const CaseConfig& config, const Model& model, int64_t steps)
      : config_(config), model_(model), steps_(steps) {
    plan_.recipe = recipe_of(config, model, steps);
    plan_.library = library_setup(config, plan_.recipe);
  }

  CasePlan plan() && {
    for (const TensorSpec& tensor : model_.tensors) add(tensor);
    const auto is_trained = [](const subject::TensorRecord& tensor) {
      return !tensor.frozen && element_count(tensor.shape) > 0;
    };
    if (std::ranges::none_of(plan_.tensors, is_trained)) throw InputError("every tensor is frozen");
    plan_.warnings.insert(plan_.warnings.end(), model_.warnings.begin(), model_.warnings.end());
    warn_of_idle_rules();
    if (config_.has_ranks()) plan_ranks();
    if (!reaches_decay(plan_.recipe.schedule, steps_)) {
      plan_.unchecked.push_back(verify::not_checked("lr decay", "the run ends before it starts"));
      plan_.warnings.push_back(plan_.unchecked.back().warning);
    }
    return std::move(plan_);
  }

 private:
  void plan_ranks() {
    const workload::Partition& partition =
        plan_.topology.emplace(plan_topology(config_, model_, config_.mesh)).partition;
    if (config_.reshard_to) plan_.resharded = plan_topology(config_, model_, *config_.reshard_to);
    for (size_t index = 0; index < plan_.tensors.size(); ++index)
      plan_split_tensor(index, partition.first_shard(index));
    if (config_.mesh.tp > 1) warn_of_whole_tensors(partition);
    if (config_.mesh.tp > 1 && config_.sequence_parallel && !partition.sums_any_over_tp())
      plan_.warnings.emplace_back(
          "--sequence-parallel applies to no tensor: it takes norms, routers and row-parallel "
          "biases");
  }

  void warn_of_whole_tensors(const workload::Partition& partition) {
    const std::string& architecture = model_.architecture;
    if (!partition.splits_any()) {
      plan_.warnings.push_back(
          fmt::format("tp splits no tensor: {}, so every rank holds all",
                      architecture.empty() ? "none has the name of a known layer"
                                           : "transformers' " + architecture + " has no tp plan"));
      return;
    }
    if (architecture.empty()) return;
    int64_t whole = 0;
    for (size_t index = 0; index < model_.tensors.size(); ++index) {
      const TensorShard shard = partition.first_shard(index);
      if (!shard.is_split()) whole += shard.length();
    }
    if (const int64_t all = model_.elements(); 2 * whole > all)
      plan_.warnings.push_back(fmt::format(
          "the tp plan of transformers' {} leaves {}% of the elements whole on each tp rank",
          architecture, 100 * whole / all));
  }

  // A tensor whose rule reaches beyond the element is judged whole, though tp splits it.
  void plan_split_tensor(size_t index, const TensorShard& shard) {
    subject::TensorRecord& record = plan_.tensors[index];
    const RuleSpec& rule = record.storage.rule();
    if (!shard.is_split() || rule.reach == Reach::element) return;
    if (record.storage.has_tensor_scale() || !optim::keeps_state_blocks(shard, record.storage))
      throw InputError(fmt::format(
          "{} is checked a whole tensor at a time, so its scaled state needs a --state-block that "
          "tp {} does not cut, or fp32 or bf16",
          rule.title, config_.mesh.tp));
    if (rule.reach != Reach::matrix || config_.muon_tp_mode == optim::TpMode::duplicated) return;
    const subject::TensorRole& role = plan_.library.roles[index];
    const optim::TensorShare share = optim::share_of(
        {.name = record.name, .shape = role.shape, .placement = {shard}, .matrices = role.matrices},
        plan_.library.members[role.member].values, 0, config_.mesh.tp);
    optim::matrices_of_shard(share);  // refuses blocks that are not equal
    if (config_.muon_tp_mode == optim::TpMode::blockwise)
      record.matrices = blockwise_matrices(share);
  }

  void add(const TensorSpec& tensor) {
    const Algorithm algorithm = config_.algorithm_for(tensor);
    subject::TensorRole role{
        tensor.grouping_shape(), tensor.is_embedding_or_output(),
        static_cast<size_t>(std::ranges::find(algorithms_, algorithm) - algorithms_.begin())};
    subject::TensorRecord record{tensor.name, tensor.shape, {}};
    // Adafactor's result depends on the shape, and the library is given that of the role.
    if (rule_of(algorithm).reach == Reach::tensor && !subject::is_python_subject(config_.subject))
      record.shape = role.shape;
    record.frozen = matches_any(config_.frozen_params, tensor.name);
    if (record.frozen) {
      record.storage.slots[Slot::param] = SlotFormat{.dtype = config_.precision.param};
    } else {
      const ParamGroup group =
          reference::settings_for(tensor.name, role.shape, role.is_embedding_or_output,
                                  plan_.library.members[role.member], plan_.library.rules);
      validate(group, plan_.recipe.schedule);
      Precision precision = config_.precision;
      role.keeps_fp32_state = config_.keeps_fp32_state(tensor);
      if (role.keeps_fp32_state) {
        const bool has_remainder = precision.state.master == MasterFormat::remainder;
        precision.state = {.master = has_remainder ? MasterFormat::remainder : MasterFormat::fp32};
      }
      // As in Transformer Engine, only the linear layers' weights.
      if (config_.fp8_param_gather && role.shape.size() == 2 && !role.is_embedding_or_output)
        precision.param = DType::fp8;
      record.storage = storage_of(precision, group.values).for_shape(record.shape);
      // A PyTorch optimizer is given each weight as it is, and knows nothing of its parts.
      if (record.storage.rule().reach == Reach::matrix && config_.splits_qkv &&
          !subject::is_python_subject(config_.subject))
        record.matrices = role.matrices = model_.qkv_matrices(tensor);
      record.group =
          index_of(group, config_.rules.split_by_dtype_and_mesh ? precision.param : DType::fp32);
    }
    plan_.recipe.intermittent.push_back(matches_any(config_.missing_grads, tensor.name));
    plan_.library.roles.push_back(std::move(role));
    plan_.tensors.push_back(std::move(record));
  }

  size_t index_of(const ParamGroup& group, DType dtype) {
    std::vector<ParamGroup>& groups = plan_.recipe.groups;
    for (size_t index = 0; index < groups.size(); ++index) {
      if (groups[index] == group && dtypes_[index] == dtype) return index;
    }
    dtypes_.push_back(dtype);
    groups.push_back(group);
    return groups.size() - 1;
  }

  template <class Picks>
  void warn_unless_any(std::string warning, bool among_frozen, Picks picks) {
    for (size_t index = 0; index < plan_.tensors.size(); ++index) {
      if (plan_.tensors[index].frozen == among_frozen && picks(index)) return;
    }
    plan_.warnings.push_back(std::move(warning));
  }

  void warn_of_idle_rules() {
    for (const auto& [flag, patterns] :
         {std::pair{"--no-weight-decay-cond", &config_.no_weight_decay_cond},
          {"--scale-lr-cond", &config_.scale_lr_cond},
          {"--missing-grads", &config_.missing_grads},
          {"--fp32-state", &config_.fp32_state},
          {"--frozen-params", &config_.frozen_params}}) {
      for (const NamePattern& pattern : *patterns) {
        warn_unless_any(fmt::format("{} {} matches no tensor", flag, quote(pattern.text())),
                        patterns == &config_.frozen_params,
                        [&](size_t index) { return pattern.matches(plan_.tensors[index].name); });
      }
    }
    for (const RuleChoice& choice : config_.rule_choices) {
      warn_unless_any(
          fmt::format("{} {} matches no tensor", choice.flag, quote(choice.pattern.text())), false,
          [&](size_t index) { return choice.pattern.matches(plan_.tensors[index].name); });
    }
    if (algorithms_.size() > 1) {
      const char* flag = config_.rule_choices.empty() ? "--muon-scalar-optimizer"
                                                      : config_.rule_choices.back().flag;
      warn_unless_any(fmt::format("{} leaves no tensor to the first optimizer", flag), false,
                      [&](size_t index) { return plan_.library.roles[index].member == 0; });
    }
    Patterns earlier;
    for (const LrOverride& rule : config_.rules.lr_overrides) {
      warn_unless_any(fmt::format("--lr-overrides {} matches no tensor that an earlier one left",
                                  quote(rule.pattern.text())),
                      false, [&](size_t index) {
                        return rule.pattern.matches(plan_.tensors[index].name) &&
                               !matches_any(earlier, plan_.tensors[index].name);
                      });
      earlier.push_back(rule.pattern);
    }
    if (config_.rules.decoupled_lr) {
      warn_unless_any("--decoupled-lr applies to no embedding or output weight", false,
                      [&](size_t index) {
                        return plan_.library.roles[index].is_embedding_or_output &&
                               !matches_any(earlier, plan_.tensors[index].name);
                      });
    }
    if (config_.fp8_param_gather) {
      warn_unless_any(
          "--fp8-param-gather applies to no tensor: it takes matrices other than embeddings", false,
          [&](size_t index) { return plan_.tensors[index].storage.has_fp8_param(); });
    }
  }

  const CaseConfig& config_;
  const Model& model_;
  int64_t steps_;
  std::vector<Algorithm> algorithms_ = config_.algorithms();  // one for each member of the chain
  CasePlan plan_;
  std::vector<DType> dtypes_;  // of each group
};

}  // namespace

CasePlan plan_case(const CaseConfig& config, const Model& model, int64_t steps) {
  return Planner(config, model, steps).plan();
}

}  // namespace optbench::suite
