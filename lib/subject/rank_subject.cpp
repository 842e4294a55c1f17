#include "lib/subject/rank_subject.h"

#include "lib/subject/device_values.h"
#include "lib/subject/drive/live_run.h"
#include "lib/subject/mirrored_backend.h"
#include "lib/workload/gradient_tree.h"

namespace optbench::subject {

RankSubject::RankSubject(std::shared_ptr<backend::Backend> backend, const comm::Group& world,
                         const std::vector<TensorRecord>& tensors, const LibrarySetup& setup,
                         const Topology& topology, const workload::Weights& weights)
    : backend_(with_host_mirrors(std::move(backend))),
      tensors_(tensors),
      topology_(topology),
      weights_(weights),
      held_(tensors.size()) {
  if (!world) return;
  rank_ = world->rank();
  optim::Grouping grouping = parameters_of_rank(tensors, setup, topology.partition, rank_);
  optim::unify_groups(*world, grouping);
  optimizer_.emplace(
      backend_,
      comm::make_process_groups(past_host_mirrors(world, backend_), topology.partition.mesh()),
      grouping.parameters, grouping.groups, setup.options, topology.options);
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    if (const std::optional<optim::Placement> placement =
            topology.partition.placement(tensor, rank_))
      held_[tensor] = {placement->shard.value()};
  }
  constexpr int64_t kStretch = 16384;
  for (size_t position = 0; position < grouping.parameters.size(); ++position) {
    Held& held = held_[tensor_at(position)].value();
    held.position = position;
    for (int64_t begin = 0; begin < held.shard.length(); begin += kStretch)
      stretches_.push_back(
          {position, begin, static_cast<size_t>(std::min(kStretch, held.shard.length() - begin))});
  }
}

Piece RankSubject::piece(size_t tensor) const {
  const std::optional<Held>& held = held_[tensor];
  if (!held) return {};
  const optim::Range owned =
      held->position ? optimizer_->owned(*held->position) : optim::Range{0, held->shard.length()};
  return {held->shard.elements.from(owned.begin), owned.length};
}

void RankSubject::start(Reload reload) {
  if (!optimizer_) return;
  const auto make = [&](size_t position, int64_t begin, bool negated, std::span<float> values) {
    const size_t tensor = tensor_at(position);
    make_weights(weights_, tensor, tensors_[tensor].storage, shard(tensor)->elements.from(begin),
                 negated, values);
  };
  optimizer_->set_weights([&](size_t position, int64_t begin, std::span<float> values) {
    make(position, begin, reload != Reload::none, values);
  });
  if (reload == Reload::none) return;
  for (const Stretch& stretch : stretches_) {
    std::vector<float> values(stretch.length);
    make(stretch.position, stretch.begin, false, values);
    const optim::Parameter& parameter = optimizer_->parameter(stretch.position);
    upload_values(*backend_, parameter.dtype, parameter.data, stretch.begin, values);
  }
  optimizer_->reload_model_params();
}

void RankSubject::contribute(const StepHeader& header, const RunSettings& recipe,
                             const workload::GradientSource& source, ThreadPool& pool) {
  optimizer_->zero_grad();
  std::vector<workload::GradientTree> trees(static_cast<size_t>(pool.threads()),
                                            workload::GradientTree(source));
  pool.for_each(stretches_.size(), [&](size_t index, size_t thread) {
    const Stretch& stretch = stretches_[index];
    const size_t tensor = tensor_at(stretch.position);
    if (recipe.withholds(header.iteration, tensor)) return;
    const optim::Parameter& parameter = optimizer_->parameter(stretch.position);
    trees[thread].sum({header.iteration, tensor, shard(tensor)->elements.from(stretch.begin),
                       stretch.length, parameter.grad_dtype, header.loss_scale},
                      topology_.partition.leaves(tensor, rank_, source));
    upload_values(*backend_, parameter.grad_dtype, parameter.grad, stretch.begin,
                  trees[thread].stored());
  });
  for (size_t position = 0; position < optimizer_->local().parameter_count(); ++position) {
    if (header.steps[tensor_at(position)] == 0) optimizer_->leave_out(position);
  }
  if (!source.batching().per_token) return;
  tokens_ = 0;
  const auto [first, end] = topology_.partition.microbatches(source.batching().microbatches, rank_);
  for (int microbatch = first; microbatch < end; ++microbatch)
    tokens_ += source.tokens(header.iteration, microbatch);
  optimizer_->set_token_count(tokens_);
}

StepReport RankSubject::step(const StepHeader& header, const RunSettings& recipe,
                             const workload::GradientSource& source, ThreadPool& pool) {
  if (!optimizer_) return {};
  double asked_scale = 0;
  const optim::StepResult result = optimizer_->step([&](double loss_scale) {
    asked_scale = loss_scale;
    contribute(header, recipe, source, pool);
    return 0.0;
  });
  // What a trainer does next: a forward pass, or on every fourth step an evaluation with no hook.
  if (topology_.options.overlap_param_gather && header.iteration % 4 == 0) {
    optimizer_->disable_pre_hook();
    optimizer_->enable_pre_hook();
  } else {
    prepare_forward();
  }
  return {!result.success, result.grad_norm, result.num_zeros, std::nullopt, asked_scale};
}

void RankSubject::prepare_forward() {
  if (!topology_.options.overlap_param_gather) return;
  for (size_t position = 0; position < optimizer().local().parameter_count(); ++position)
    optimizer().pre_forward(position);
}

size_t RankSubject::gradient_bytes(size_t position) const {
  return byte_size(optimizer_->parameter(position).grad_dtype,
                   shard(tensor_at(position))->length());
}

void RankSubject::keep_gradients(const StepHeader& header, const RunSettings& recipe,
                                 const workload::GradientSource& source, ThreadPool& pool) {
  contribute(header, recipe, source, pool);
  for (size_t position = 0; position < optimizer().local().parameter_count(); ++position) {
    const size_t bytes = gradient_bytes(position);
    backend_->copy(optimizer().parameter(position).grad, bytes,
                   kept_gradients_.emplace_back(backend_->allocate(bytes)).get());
  }
}

void RankSubject::restore_gradients() {
  for (size_t position = 0; position < kept_gradients_.size(); ++position)
    backend_->copy(kept_gradients_[position].get(), gradient_bytes(position),
                   optimizer().parameter(position).grad);
  optimizer().set_token_count(tokens_);
}

StepTimes RankSubject::repeat_step() {
  bool success = false;
  StepTimes times = time_on(*backend_, [&] {
    success = optimizer().step().success;
    prepare_forward();
  });
  times.skipped = !success;
  return times;
}

void RankSubject::read_state(size_t tensor, Slot slot, int64_t begin,
                             std::span<float> values) const {
  const std::optional<size_t> position = held_[tensor].value().position;
  if (!position) return read_shard(tensor, begin, values);
  optimizer_->local().read_state(*position, slot, begin, values);
}

void RankSubject::read_gradient(size_t tensor, int64_t begin, std::span<float> values) const {
  const size_t position = held_[tensor].value().position.value();
  const optim::Parameter& parameter = optimizer_->parameter(position);
  download_values(*backend_, parameter.grad_dtype, parameter.grad,
                  optimizer_->owned(position).begin + begin, values);
}

// The optimizer is never given a frozen tensor, so the trainer need not keep it anywhere.
void RankSubject::read_shard(size_t tensor, int64_t begin, std::span<float> values) const {
  const Held& held = held_[tensor].value();
  if (held.position) return optimizer_->read_parameter(*held.position, begin, values);
  make_weights(weights_, tensor, tensors_[tensor].storage, held.shard.elements.from(begin), false,
               values);
}

}  // namespace optbench::subject
