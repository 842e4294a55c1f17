#include "lib/optim/distributed/rank_buffers.h"

#include <fmt/format.h>

#include "lib/backend/allocation.h"
#include "lib/comm/staged.h"
#include "lib/core/errors.h"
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

std::string placement_error(const Parameter& parameter, const comm::ProcessGroups& groups) {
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
    if (const std::string fault = placement_error(parameter, groups); !fault.empty())
      throw InputError(fmt::format("parameter {} {}", quote(parameter.name), fault));
    storages.push_back(storage_for(parameter, param_groups, options.formats, options.fp8));
  }
  return storages;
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
      layout(parameters, groups.mesh, optimizer_options.formats, options, storages),
      cost(cost_of(parameters, storages, layout, groups.mesh, position, options)),
      scale_memory(backend::allocate_zeros(*backend, cost.fp8_scales)) {
  if (options.microbatches < 0 || options.bucket_size < 0)
    throw InputError("the microbatches and the bucket size cannot be negative");
  add_stages(staged_cost(shares_of(parameters, param_groups, layout, position), optimizer_options),
             groups.mesh.tp, options, cost);
  for (const BufferLayout::Buffer& buffer : layout.buffers) {
    parameter_memory.push_back(
        backend::allocate_zeros(*backend, byte_size(buffer.dtype, buffer.length)));
    gradient_memory.push_back(
        backend::allocate_zeros(*backend, byte_size(buffer.grad_dtype, buffer.length)));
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

}  // namespace optbench::optim
