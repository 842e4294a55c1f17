#include "lib/subject/topology.h"

#include <algorithm>

namespace optbench::subject {

optim::Grouping parameters_of_rank(const std::vector<TensorRecord>& tensors,
                                   const LibrarySetup& setup, const workload::Partition& partition,
                                   int rank) {
  optim::Grouping all;
  for (size_t member = 0; member < setup.members.size(); ++member) {
    std::vector<optim::Parameter> parameters;
    for (uint32_t index = 0; index < tensors.size(); ++index) {
      std::optional<optim::Placement> placement = partition.placement(index, rank);
      const TensorRole& role = setup.roles[index];
      if (!placement || role.member != member) continue;
      parameters.push_back({.name = tensors[index].name,
                            .shape = role.shape,
                            .dtype = tensors[index].storage.format(Slot::param).dtype,
                            .grad_dtype = tensors[index].storage.grad,
                            .id = index,
                            .frozen = tensors[index].frozen,
                            .is_embedding_or_output = role.is_embedding_or_output,
                            .placement = std::move(*placement),
                            .matrices = role.matrices,
                            .keeps_fp32_state = role.keeps_fp32_state});
    }
    optim::Grouping own =
        optim::group_parameters(std::move(parameters), setup.members[member], setup.rules);
    for (optim::Parameter& parameter : own.parameters)
      all.parameters.emplace_back(std::move(parameter)).group += all.groups.size();
    all.groups.insert(all.groups.end(), own.groups.begin(), own.groups.end());
  }
  std::sort(all.parameters.begin(), all.parameters.end(),
            [](const auto& a, const auto& b) { return a.id < b.id; });
  return all;
}

}  // namespace optbench::subject
