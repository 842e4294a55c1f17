#include "lib/optim/engine.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "lib/core/errors.h"
#include "lib/core/host/ieee_mode.h"
#include "lib/core/require.h"
#include "lib/core/text.h"
#include "lib/optim/coefficients.h"
#include "lib/optim/scheduler.h"
#include "lib/optim/state_access.h"

namespace optbench::optim {
namespace {

void require_aligned(const Parameter& parameter, std::string_view what, const void* data,
                     DType dtype) {
  if (reinterpret_cast<uintptr_t>(data) % byte_size(dtype, 1) == 0) return;
  throw InputError(fmt::format("the {} of parameter {} is not aligned for {}", what,
                               quote(parameter.name), traits(dtype).name));
}

void require_valid_pointers(const Parameter& parameter) {
  if (element_count(parameter.shape) > 0) {
    if (parameter.data == nullptr)
      throw InputError(fmt::format("parameter {} has no data", quote(parameter.name)));
    if (parameter.dtype == DType::fp8 && parameter.fp8_scales == nullptr) {
      throw InputError(fmt::format("FP8 parameter {} has no scales", quote(parameter.name)));
    }
  }
  require_aligned(parameter, "data", parameter.data, parameter.dtype);
  require_aligned(parameter, "gradient", parameter.grad, parameter.grad_dtype);
  require_aligned(parameter, "scale array", parameter.fp8_scales, DType::fp32);
}

// A tied weight that is listed twice would be updated twice, by racing threads.
void require_distinct(const std::vector<ManagedTensor*>& tensors) {
  std::set<std::string_view> names;
  std::vector<std::tuple<uintptr_t, size_t, std::string_view>> extents;
  for (const ManagedTensor* tensor : tensors) {
    const Parameter& parameter = tensor->parameter;
    if (!names.insert(parameter.name).second)
      throw InputError(fmt::format("two parameters are named {}", quote(parameter.name)));
    const size_t bytes = byte_size(parameter.dtype, tensor->work.length);
    if (bytes > 0)
      extents.emplace_back(reinterpret_cast<uintptr_t>(parameter.data), bytes, parameter.name);
  }
  std::sort(extents.begin(), extents.end());
  for (size_t i = 1; i < extents.size(); ++i) {
    const auto& [start, bytes, name] = extents[i - 1];
    if (start + bytes > std::get<0>(extents[i])) {
      throw InputError(fmt::format("parameters {} and {} share memory; list a tied weight once",
                                   quote(name), quote(std::get<2>(extents[i]))));
    }
  }
}

}  // namespace

std::shared_ptr<Member> make_member(std::shared_ptr<backend::Backend> backend,
                                    const std::vector<Parameter>& parameters,
                                    std::vector<ParamGroup> groups, const Options& options,
                                    const std::vector<PieceOfTensor>& pieces) {
  if (!backend) throw InputError("the optimizer needs a back end");
  for (const ParamGroup& group : groups) validate(group);
  for (const Parameter& parameter : parameters) require_valid_pointers(parameter);
  const IeeeMode ieee;
  auto member = std::make_shared<Member>();
  member->state = lay_out_state(*backend, parameters, groups, options.formats, options.fp8, pieces);
  std::vector<TensorShare> shares;
  for (const ManagedTensor& tensor : member->state.tensors) {
    StateAccess(*backend, tensor).adopt_param();
    if (tensor.share) shares.push_back(*tensor.share);
  }
  for (const TensorShare& share : shares) {
    std::unique_ptr<StagedRule>& rule = member->staged_rules[share.values.algorithm];
    if (!rule) rule = make_staged_rule(share.values.algorithm, *backend, shares, options);
  }
  member->backend = std::move(backend);
  member->groups_as_built = groups;
  member->groups = std::move(groups);
  member->seed = options.seed;
  return member;
}

Engine::Engine(std::vector<std::shared_ptr<Member>> all_members, StepOptions step_options)
    : members(std::move(all_members)),
      options(std::move(step_options)),
      scaler(initial_scaler_state(options.loss_scaling)) {
  require_non_negative("max_grad_norm", options.max_grad_norm);
  validate(options.loss_scaling);
  validate(options.schedule);
  if (members.empty()) throw InputError("a chain needs at least one member");
  std::vector<kernels::TensorWork> work;
  std::vector<kernels::CastWork> casts;
  for (const std::shared_ptr<Member>& member : members) {
    if (member->backend != members.front()->backend)
      throw InputError("the members of a chain must share one back end");
    for (ManagedTensor& tensor : member->state.tensors) {
      if (tensor.cast && !tensor.piece)
        casts.emplace_back(*tensor.cast).tensor = static_cast<uint32_t>(tensors.size());
      // Default ids run over the whole chain, so that members do not share their random streams.
      work.emplace_back(tensor.work).id = tensor.parameter.id.value_or(tensors.size());
      tensors.push_back(&tensor);
      group_of.push_back(groups.size() + tensor.parameter.group);
    }
    for (ParamGroup& group : member->groups) groups.push_back(&group);
  }
  require_distinct(tensors);
  group_steps_.resize(groups.size());
  inputs_.resize(tensors.size());
  rules_.reserve(tensors.size());
  plan_stages(work);
  plan_ = backend().plan(std::move(work), std::move(casts));
}

void Engine::plan_stages(const std::vector<kernels::TensorWork>& work) {
  std::vector<kernels::TensorWork> passes;
  size_t first = 0;
  for (const std::shared_ptr<Member>& member : members) {
    const size_t end = first + member->state.tensors.size();
    for (const auto& [algorithm, rule] : member->staged_rules) {
      Stage& stage = stages_.emplace_back(Stage{rule.get(), {}});
      for (size_t index = first; index < end; ++index) {
        const std::optional<TensorShare>& share = tensors[index]->share;
        if (!share || share->values.algorithm != algorithm) continue;
        stage.tensors.push_back(index);
        append_passes(*tensors[index], work[index], *rule, passes);
      }
    }
    first = end;
  }
  if (!passes.empty()) passes_ = backend().plan(std::move(passes), {});
}

Engine::~Engine() {
  try {
    settle();
  } catch (const ResourceError&) {
    // The device is lost. A destructor must not throw, and the next call on a member will.
  }
}

ManagedTensor& Engine::tensor_at(size_t index) const {
  if (index >= tensors.size())
    throw InputError(fmt::format("there is no parameter {} among {}", index, tensors.size()));
  return *tensors[index];
}

void Engine::set_gradient(size_t index, void* grad) const {
  Parameter& parameter = tensor_at(index).parameter;
  require_aligned(parameter, "gradient", grad, parameter.grad_dtype);
  parameter.grad = grad;
}

bool Engine::measures_norm() const {
  return options.max_grad_norm > 0 || options.skip_non_finite || options.loss_scaling.dynamic;
}

Hyperparameters Engine::in_force(const ParamGroup& group) const {
  Hyperparameters values = group.values;
  values.lr =
      group.lr_mult * (options.lr_function ? options.lr_function(applied_steps, group)
                                           : scheduled_lr(options.schedule, group, applied_steps));
  values.weight_decay =
      group.wd_mult * scheduled_weight_decay(options.schedule, group, applied_steps);
  require_non_negative("the scheduled lr", values.lr);
  return values;
}

void Engine::prepare_groups() {
  size_t index = 0;
  for (const std::shared_ptr<Member>& member : members) {
    for (size_t own = 0; own < member->groups.size(); ++own) {
      const ParamGroup& group = member->groups[own];
      validate(group, options.schedule);
      if (!keep_the_same_state(group.values, member->groups_as_built[own].values)) {
        throw InputError("a group's algorithm and the moments that it keeps cannot change");
      }
      group_steps_[index++] = {in_force(group), member->seed, 0, 0};
    }
  }
}

bool Engine::prepare_inputs() {
  rules_.clear();
  bool has_pending_weights = false;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const ManagedTensor& tensor = *tensors[index];
    GroupStep& group = group_steps_[group_of[index]];
    if (tensor.parameter.grad != nullptr && group.step != tensor.steps + 1) {
      group.step = tensor.steps + 1;
      group.rule = static_cast<uint32_t>(rules_.size());
      rules_.push_back(coefficients_for(group.in_force, group.step, group.seed));
    }
    inputs_[index] = {tensor.parameter.grad, group.rule};
    last_step.parameters_with_gradients += tensor.parameter.grad == nullptr ? 0 : 1;
    has_pending_weights = has_pending_weights || !tensor.pending_weights.empty();
  }
  return has_pending_weights;
}

void Engine::launch(std::optional<double> loss) {
  // This comes first, since waiting for the last step would invalidate the caller's capture.
  backend().refuse_graph_capture();
  settle();
  const IeeeMode ieee;
  prepare_groups();
  last_step = {};
  last_step.loss = loss;
  if (prepare_inputs()) {
    launch_with_pending_weights();
  } else {
    launch_plan();
  }
}

void Engine::measure_alone(kernels::NormRequest& norm) const {
  const backend::ProfilerRange range(backend(), "optbench norm");
  const kernels::PartialNorm sum = plan_->sum_squares(inputs_);
  norm.sum_of_squares = sum.sum_of_squares;
  // Megatron counts zeros after clipping. These are the stored gradients', which needs no further
  // pass.
  norm.zeros = sum.zeros;
  if (!kernels::needs_exact_sum(sum.sum_of_squares, sum.depth, norm.loss_scale)) return;
  kernels::ExactSum digits = plan_->sum_squares_exactly(inputs_);
  norm.sum_of_squares = kernels::round_to_double(digits);
}

void Engine::run_stages(float grad_scale) const {
  size_t next_pass = 0;
  for (const Stage& stage : stages_) {
    StagedStep step(*passes_, tp_peers, grad_scale);
    for (const size_t index : stage.tensors) {
      const size_t first_pass = std::exchange(next_pass, next_pass + 2);
      if (inputs_[index].grad == nullptr) continue;
      const TensorShare& share = tensors[index]->share.value();
      step.tensors.push_back({tensors[index], &share, &group_steps_[group_of[index]].in_force,
                              rules_[inputs_[index].rule], first_pass,
                              stage.rule->directions_of(share)});
    }
    stage.rule->run(step);
  }
}

// Staged rules need the norm on the host, since a skipped step must not reach their collectives or
// their state. They run before the plan, whose launch ends by casting every FP8 parameter.
void Engine::launch_plan() {
  kernels::NormRequest norm{options.max_grad_norm, scaler.scale, measures_norm()};
  if (measure_over_ranks && std::exchange(norm.measure, false))
    measure_over_ranks(*plan_, inputs_, norm);
  if (!stages_.empty()) {
    if (std::exchange(norm.measure, false)) measure_alone(norm);
    const kernels::StepOutcome outcome = kernels::decide_step(norm.sum_of_squares, norm);
    if (!outcome.skipped) run_stages(outcome.grad_scale);
  }
  plan_->launch(inputs_, rules_, norm);
  const Schedule& schedule = options.schedule;
  const bool has_progress = options.loss_scaling.dynamic || options.lr_function ||
                            schedule.style != LrStyle::constant || schedule.warmup_steps > 0 ||
                            schedule.weight_decay;
  for (const std::shared_ptr<Member>& member : members) {
    member->stepping = this;
    member->progress_owner = has_progress ? identity_ : nullptr;
  }
}

// Pending weights are written into the tensor for the update to read. A skipped step restores the
// model's weights, and leaves the new ones pending.
void Engine::launch_with_pending_weights() {
  std::vector<std::pair<ManagedTensor*, std::vector<float>>> models;
  for (ManagedTensor* tensor : tensors) {
    if (tensor->pending_weights.empty() || tensor->parameter.grad == nullptr) continue;
    const StateAccess access(backend(), *tensor);
    access.read(Slot::param, 0, models.emplace_back(tensor, tensor->pending_weights.size()).second);
    access.write(tensor->storage.weight(), source_of(tensor->pending_weights));
  }
  launch_plan();
  settle();
  for (const auto& [tensor, model] : models) {
    if (last_step.success) {
      tensor->pending_weights = std::vector<float>();
    } else {
      StateAccess(backend(), *tensor).write(Slot::param, source_of(model));
    }
  }
}

void Engine::require_saveable() const {
  for (const ParamGroup* group : groups) validate(*group);
  for (const std::shared_ptr<Member>& member : members) {
    if (member->progress_owner && member->progress_owner != identity_) {
      throw InputError(
          "the last step was another optimizer's, such as a chain's, and it holds the schedule's "
          "position and the loss scale; save that one");
    }
  }
}

void Engine::settle() {
  for (const std::shared_ptr<Member>& member : members) {
    if (member->stepping != nullptr) member->stepping->book_outcome();
  }
}

void Engine::book_outcome() {
  for (const std::shared_ptr<Member>& member : members) member->stepping = nullptr;
  const kernels::StepOutcome outcome = plan_->wait();
  last_step.success = !outcome.skipped;
  last_step.grad_scale = outcome.grad_scale;
  if (measures_norm()) {
    last_step.grad_norm = outcome.grad_norm;
    last_step.num_zeros = outcome.zeros;
  }
  update_scaler(options.loss_scaling, outcome.skipped, scaler);
  if (outcome.skipped) return;
  ++applied_steps;
  for (size_t index = 0; index < tensors.size(); ++index)
    tensors[index]->steps += inputs_[index].grad == nullptr ? 0 : 1;
}

}  // namespace optbench::optim
