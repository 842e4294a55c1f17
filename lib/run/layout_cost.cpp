#include "lib/run/layout_cost.h"

#include <fmt/format.h>

#include <algorithm>

#include "lib/core/text.h"
#include "lib/optim/state_layout.h"

namespace optbench::run {
namespace {

using comm::GroupKind;

// The ranks that differ only in their data-parallel index have the same parameters and buffers.
class ModelRank {
 public:
  ModelRank(const suite::CasePlan& plan, const subject::Topology& topology, int rank)
      : topology_(topology),
        grouping_(
            subject::parameters_of_rank(plan.tensors, plan.library, topology.partition, rank)),
        layout_(grouping_.parameters, topology.partition.mesh(), plan.library.options.formats,
                topology.options) {
    const optim::Options& options = plan.library.options;
    for (const optim::Parameter& parameter : grouping_.parameters)
      storages_.push_back(
          optim::storage_for(parameter, grouping_.groups, options.formats, options.fp8));
  }

  void account_for(int rank, LayoutCost& cost, std::vector<std::vector<Piece>>& owned) const {
    const comm::Mesh& mesh = topology_.partition.mesh();
    const optim::Position position = optim::position_of(mesh, rank);
    cost.ranks[static_cast<size_t>(rank)] =
        optim::cost_of(grouping_.parameters, storages_, layout_, mesh, position, topology_.options);
    cost.buckets = std::max(cost.buckets, layout_.buckets.size());
    for (size_t index = 0; index < storages_.size(); ++index) {
      const optim::Parameter& parameter = grouping_.parameters[index];
      const Piece piece = layout_.piece(index, layout_.buffer_of(index).member_at(position));
      if (piece.length > 0 && layout_.is_counted(index, parameter.placement, position))
        owned[parameter.id.value()].push_back(piece);
    }
  }

 private:
  const subject::Topology& topology_;
  optim::Grouping grouping_;
  optim::BufferLayout layout_;
  std::vector<Storage> storages_;
};

}  // namespace

size_t LayoutCost::fullest_rank() const {
  const auto lower = [](const optim::RankCost& a, const optim::RankCost& b) {
    return a.peak() < b.peak();
  };
  return static_cast<size_t>(std::max_element(ranks.begin(), ranks.end(), lower) - ranks.begin());
}

LayoutCost cost_of_layout(const suite::CasePlan& plan, const subject::Topology& topology) {
  const comm::Mesh& mesh = topology.partition.mesh();
  LayoutCost cost;
  cost.ranks.resize(static_cast<size_t>(mesh.world()));
  std::vector<std::vector<Piece>> owned(plan.tensors.size());
  for (const int first : mesh.members(GroupKind::tp_ep_pp, 0)) {
    const ModelRank model_rank(plan, topology, first);
    for (const int rank : mesh.members(GroupKind::expt_dp, first))
      model_rank.account_for(rank, cost, owned);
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
  for (const subject::TensorRecord& tensor : plan.tensors) {
    subject::add_library_bytes(tensor.storage, tensor.shape, plan.library.view_offset, rank);
    if (tensor.frozen || element_count(tensor.shape) == 0) continue;
    cost.elements += element_count(tensor.shape);
    ++cost.pieces;
  }
  return cost;
}

}  // namespace optbench::run
