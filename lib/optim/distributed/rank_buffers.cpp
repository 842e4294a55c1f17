#include "lib/optim/distributed/rank_buffers.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lib/comm/host_values.h"
#include "lib/comm/staged.h"
#include "lib/core/errors.h"
#include "lib/core/hasher.h"
#include "lib/core/text.h"
#include "lib/optim/state_layout.h"

namespace optbench::optim {
namespace {

comm::ProcessGroups groups_for(comm::ProcessGroups groups,
                               const std::shared_ptr<backend::Backend>& backend) {
  if (!backend) throw InputError("the optimizer needs a back end");
  for (comm::Group* group : {&groups.tp, &groups.dp_cp, &groups.expt_dp, &groups.embedding})
    *group = comm::for_backend(*group, backend);
  return groups;
}

std::string misplacement(const Parameter& parameter, const comm::ProcessGroups& groups) {
  const Placement& placement = parameter.placement;
  const bool is_split = placement.shard && placement.shard->is_split();
  if (parameter.data != nullptr || parameter.grad != nullptr || parameter.fp8_scales != nullptr)
    return "has memory of its own; a distributed optimizer keeps it in its buffers";
  if (placement.is_partial_over_tp && is_split)
    return "is split over tp, so its gradient cannot be summed over tp";
  if (is_split && placement.shard->room * groups.mesh.tp < element_count(parameter.shape))
    return "is cut into more shards than tp has ranks";
  const int tied_stage = placement.tie == Tie::original ? 0 : groups.mesh.pp - 1;
  if (placement.tie != Tie::none && (groups.mesh.pp == 1 || groups.stage != tied_stage))
    return "is tied, which needs the original on the first of several stages and the copy on the "
           "last";
  return "";
}

std::vector<Storage> storages_of(const std::vector<Parameter>& parameters,
                                 const comm::ProcessGroups& groups,
                                 const std::vector<ParamGroup>& param_groups,
                                 const Options& options) {
  std::vector<Storage> storages;
  for (const Parameter& parameter : parameters) {
    if (const std::string fault = misplacement(parameter, groups); !fault.empty())
      throw InputError(fmt::format("parameter {} {}", quote(parameter.name), fault));
    storages.push_back(storage_for(parameter, param_groups, options.formats, options.fp8));
  }
  return storages;
}

// All that decides which collectives a rank calls, or what its replicas compute, but the schedule.
std::string text_of(const Options& options, const DistributedOptions& distributed) {
  const StateFormats& formats = options.formats;
  const StepOptions& step = options.step;
  return fmt::format(
      "{} {} {}",
      std::tuple(static_cast<int>(formats.master), traits(formats.exp_avg).name,
                 traits(formats.exp_avg_sq).name, formats.block, static_cast<int>(formats.rounding),
                 options.fp8.describe(), options.seed),
      std::tuple(step.max_grad_norm, step.skip_non_finite, step.loss_scaling.dynamic,
                 step.loss_scaling.scale),
      std::tuple(distributed.sharded, static_cast<int>(distributed.reduce),
                 distributed.microbatches, distributed.per_token_loss,
                 distributed.overlap_param_gather, distributed.transfer_bytes));
}

template <class Picks>
bool is_alike_over(comm::Communicator& group, const RankBuffers& rank, Picks picks) {
  Hasher hash;
  for (size_t index = 0; index < rank.parameters.size(); ++index) {
    if (!picks(index)) continue;
    const Parameter& parameter = rank.parameters[index];
    const BufferLayout::Place& place = rank.layout.places[index];
    const Range& bucket = rank.layout.buckets[place.bucket].range;
    const std::string text = fmt::format(
        "{} {} {} {} {} {} {} {} {};", parameter.name, to_text(parameter.shape), place.shard.room,
        place.range.begin - bucket.begin, bucket.length, traits(parameter.dtype).name,
        traits(parameter.grad_dtype).name, parameter.group, parameter.placement.is_partial_over_tp);
    hash.add(std::as_bytes(std::span(text)));
  }
  const std::vector<std::string> hashes =
      comm::gather_texts(group, "the check of the parameters", hash.hex());
  return std::count(hashes.begin(), hashes.end(), hashes.front()) == std::ssize(hashes);
}

}  // namespace

RankBuffers::RankBuffers(std::shared_ptr<backend::Backend> on,
                         const comm::ProcessGroups& process_groups, std::vector<Parameter> shards,
                         const std::vector<ParamGroup>& param_groups,
                         const Options& optimizer_options, DistributedOptions distributed_options)
    : backend(std::move(on)),
      groups(groups_for(process_groups, backend)),
      options(std::move(distributed_options)),
      position{groups.tp->rank(), groups.dp_cp->rank(), groups.expt_dp->rank(), groups.stage},
      parameters(std::move(shards)),
      storages(storages_of(parameters, groups, param_groups, optimizer_options)),
      layout(parameters, groups.mesh, optimizer_options.formats, options),
      cost(cost_of(parameters, storages, layout, groups.mesh, position, options)),
      scale_memory(backend->allocate(cost.fp8_scales)) {
  if (options.microbatches < 0 || options.bucket_size < 0)
    throw InputError("the microbatches and the bucket size cannot be negative");
  for (const BufferLayout::Buffer& buffer : layout.buffers) {
    parameter_memory.push_back(backend->allocate(byte_size(buffer.dtype, buffer.length)));
    gradient_memory.push_back(backend->allocate(byte_size(buffer.grad_dtype, buffer.length)));
  }
  std::byte* scales = scale_memory.get();
  for (size_t index = 0; index < parameters.size(); ++index) {
    Parameter& parameter = parameters[index];
    const BufferLayout::Place& place = layout.places[index];
    parameter.data = parameters_at(layout.buckets[place.bucket].buffer, place.range.begin);
    parameter.grad = gradients_at(layout.buckets[place.bucket].buffer, place.range.begin);
    if (parameter.dtype != DType::fp8) continue;
    parameter.fp8_scales = scales;
    scales += fp8_scale_bytes(cast_grid(parameter.shape, place.shard, optimizer_options.fp8),
                              optimizer_options.fp8);
  }
}

void require_matching_ranks(const RankBuffers& rank, const std::vector<ParamGroup>& param_groups,
                            const Options& options) {
  const auto is_expert = [&](size_t index) { return rank.layout.buffer_of(index).is_expert; };
  const comm::ProcessGroups& groups = rank.groups;
  std::string unlike;
  if (!is_alike_over(*groups.dp_cp, rank, std::not_fn(is_expert))) unlike = "dp_cp";
  if (!is_alike_over(*groups.expt_dp, rank, is_expert)) unlike = "expt_dp";
  if (!is_alike_over(*groups.tp, rank, [](size_t) { return true; })) unlike = "tp";
  const auto is_tied = [&](size_t index) {
    return rank.parameters[index].placement.tie != Tie::none;
  };
  if (groups.embedding && !is_alike_over(*groups.embedding, rank, is_tied))
    unlike = "the first and last stage";

  const std::string own_options = text_of(options, rank.options);
  const auto all_options =
      comm::gather_texts(*groups.world, "the check of the options", own_options);
  const auto all_groups =
      comm::gather_lists(*groups.world, "the check of the groups", param_groups);
  comm::all_or_none(*groups.world, "the check of the ranks", [&] {
    if (own_options != all_options.front()) throw InputError("its options are not rank 0's");
    if (param_groups != all_groups.front())
      throw InputError("its parameter groups are not rank 0's; unify_groups makes them so");
    if (!unlike.empty())
      throw InputError(fmt::format("the ranks of {} were not given the same parameters", unlike));
  });
}

}  // namespace optbench::optim
