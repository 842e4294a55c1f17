#include "lib/run/layout_cost.h"

#include <fmt/format.h>

#include <algorithm>

#include "lib/core/text.h"
#include "lib/optim/state_layout.h"

namespace optbench::run {

size_t LayoutCost::fullest_rank() const {
  const auto fullest = std::ranges::max_element(ranks, {}, &optim::RankCost::peak);
  return static_cast<size_t>(fullest - ranks.begin());
}

LayoutCost cost_of_layout(const suite::CasePlan& plan, const subject::Topology& topology) {
  const comm::Mesh& mesh = topology.partition.mesh();
  LayoutCost cost;
  cost.ranks.resize(static_cast<size_t>(mesh.world()));
  std::vector<std::vector<Piece>> owned(plan.tensors.size());
  const optim::Options& options = plan.library.options;
  for (const int first : mesh.members(comm::GroupKind::tp_ep_pp, 0)) {
    const optim::Grouping grouping =
        subject::parameters_of_rank(plan.tensors, plan.library, topology.partition, first);
    const std::vector<optim::Parameter>& parameters = grouping.parameters;
    std::vector<Storage> storages;
    storages.reserve(parameters.size());
    for (const optim::Parameter& parameter : parameters)
      storages.push_back(
          optim::storage_for(parameter, grouping.groups, options.formats, options.fp8));
    const optim::BufferLayout layout(parameters, mesh, options.formats, topology.options, storages);
    cost.buckets = std::max(cost.buckets, layout.buckets.size());
    // The ranks that differ only in their data-parallel index have the same parameters and buffers.
    for (const int rank : mesh.members(comm::GroupKind::expt_dp, first)) {
      const optim::Position position = optim::position_of(mesh, rank);
      optim::RankCost& own = cost.ranks[static_cast<size_t>(rank)] =
          optim::cost_of(parameters, storages, layout, mesh, position, topology.options);
      const auto shares = optim::shares_of(parameters, grouping.groups, layout, position);
      optim::add_stages(optim::staged_cost(shares, options), mesh.tp, topology.options, own);
      for (size_t index = 0; index < parameters.size(); ++index) {
        const Piece piece = layout.piece(index, layout.buffer_of(index).member_at(position));
        if (piece.length > 0 && layout.is_counted(index, parameters[index].placement, position))
          owned[parameters[index].id.value()].push_back(piece);
      }
    }
  }
  for (size_t index = 0; index < owned.size(); ++index) {
    const subject::TensorRecord& tensor = plan.tensors[index];
    if (tensor.frozen) continue;
    cost.elements += element_count(tensor.shape);
    cost.pieces += std::ssize(owned[index]);
    const std::string fault = coverage_error(owned[index], element_count(tensor.shape));
    if (cost.fault.empty() && !fault.empty())
      cost.fault = fmt::format("in {}, {}", quote(tensor.name), fault);
  }
  return cost;
}

LayoutCost cost_of_case(const suite::CasePlan& plan) {
  if (plan.topology) return cost_of_layout(plan, *plan.topology);
  LayoutCost cost;
  optim::RankCost& rank = cost.ranks.emplace_back();
  rank.stages = subject::library_scratch_bytes(plan.tensors, plan.library);
  for (const subject::TensorRecord& tensor : plan.tensors) {
    subject::add_library_bytes(tensor.storage, tensor.shape, plan.library.view_offset, rank);
    if (tensor.frozen || element_count(tensor.shape) == 0) continue;
    cost.elements += element_count(tensor.shape);
    ++cost.pieces;
  }
  return cost;
}

}  // namespace optbench::run
