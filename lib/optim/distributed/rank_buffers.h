// One rank's share of a model: its groups, its layout, and the flat buffers that follow from it.
#pragma once

#include "lib/backend/backend.h"
#include "lib/comm/process_groups.h"
#include "lib/optim/distributed/rank_cost.h"
#include "lib/optim/options.h"

namespace optbench::optim {

struct RankBuffers {
  // Makes no collective call. Throws InputError, naming the parameter.
  RankBuffers(std::shared_ptr<backend::Backend> on, const comm::ProcessGroups& process_groups,
              std::vector<Parameter> shards, const std::vector<ParamGroup>& param_groups,
              const Options& optimizer_options, DistributedOptions distributed_options);

  comm::Communicator& group_of(const BufferLayout::Buffer& buffer) const {
    return buffer.is_expert ? *groups.expt_dp : *groups.dp_cp;
  }
  // This rank's index in the group that reduces a parameter's gradient.
  int member_for(size_t parameter) const { return layout.buffer_of(parameter).member_at(position); }
  Range owned(size_t parameter) const { return layout.owned(parameter, member_for(parameter)); }
  std::byte* owned_gradient(size_t parameter) const {
    const Parameter& shard = parameters[parameter];
    return static_cast<std::byte*>(shard.grad) +
           byte_size(shard.grad_dtype, owned(parameter).begin);
  }
  bool is_counted(size_t parameter) const {
    return layout.is_counted(parameter, parameters[parameter].placement, position);
  }

  std::byte* parameters_at(size_t buffer, int64_t element) const {
    return parameter_memory[buffer].get() + byte_size(layout.buffers[buffer].dtype, element);
  }
  std::byte* gradients_at(size_t buffer, int64_t element) const {
    return gradient_memory[buffer].get() + byte_size(layout.buffers[buffer].grad_dtype, element);
  }

  std::shared_ptr<backend::Backend> backend;
  comm::ProcessGroups groups;  // adapted to the back end's memory by comm::for_backend
  DistributedOptions options;
  Position position;
  std::vector<Parameter> parameters;  // `data` and `grad` point to the shards in the buffers
  std::vector<Storage> storages;
  BufferLayout layout;
  RankCost cost;
  std::vector<Memory> parameter_memory;  // these two have one entry for each of layout.buffers
  std::vector<Memory> gradient_memory;
  Memory scale_memory;
};

}  // namespace optbench::optim
