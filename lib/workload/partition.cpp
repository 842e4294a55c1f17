#include "lib/workload/partition.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/workload/transformers_model.h"

namespace optbench::workload {
namespace {

using comm::GroupKind;
using Split = ParallelRole::Split;
using Partial = ParallelRole::Partial;

Cut cut_for(const Model& model, const TensorSpec& tensor, const ParallelRole& role, int tp) {
  const int64_t extent = tensor.grouping_shape()[role.dimension];
  const bool divides = extent % (role.sections * tp) == 0;
  if (role.split == Split::uneven) return {role.dimension, ceil_div(extent, tp)};
  // Megatron pads a vocabulary to a multiple of 128 x tp. The padding gets room, but no state.
  if (role.split == Split::vocabulary && !divides)
    return {0, ceil_div(extent, int64_t{128} * tp) * 128};
  if (!divides) {
    const char* section = role.sections == 2 ? "each half of " : "each third of ";
    throw InputError(fmt::format("tp {} does not divide {}dimension {} of {}, which is {}", tp,
                                 role.sections > 1 ? section : "", role.dimension,
                                 quote(tensor.name), to_text(tensor.shape)));
  }
  const bool by_keys = role.split == Split::key_heads;
  int64_t heads = tensor.declared ? tensor.declared->heads : 0;
  if (by_keys || role.split == Split::query_heads)
    heads = by_keys ? model.key_heads : model.query_heads;
  if (heads % tp != 0) {
    throw InputError(fmt::format("tp {} does not divide the {} of {}", tp,
                                 counted(heads, by_keys ? "key head" : "attention head"),
                                 quote(tensor.name)));
  }
  return {role.dimension, extent / role.sections / tp, role.sections};
}

void require_divides(std::string_view factor, int size, int64_t count, std::string_view noun,
                     std::string_view example) {
  if (size == 1) return;
  if (count == 0)
    throw InputError(
        fmt::format("{} {} needs a model with {}s, such as {}", factor, size, noun, example));
  if (count % size != 0)
    throw InputError(
        fmt::format("{} {} does not divide the model's {}", factor, size, counted(count, noun)));
}

// Refuses a layout for which the plans of a model that transformers built do not suffice.
void require_plans(const Model& model, const comm::Mesh& mesh, int64_t experts) {
  if (model.architecture.empty()) return;
  if (mesh.ep > 1 && experts == 0)
    throw InputError(
        fmt::format("ep {} needs a plan for the experts, and transformers' {} has none", mesh.ep,
                    model.architecture));
  for (const TensorSpec& tensor : model.tensors) {
    if (mesh.tp == 1 || !tensor.declared || tensor.declared->unknown_style.empty()) continue;
    throw InputError(fmt::format("the tp plan of {} splits {} as {}, a style that optbench lacks",
                                 model.architecture, quote(tensor.name),
                                 quote(tensor.declared->unknown_style)));
  }
}

// Cuts `count` leaves into `runs` consecutive runs, and returns [first, end) of the `index`th. If
// `runs` is a power of two, each run is a subtree of the pairwise sum.
std::pair<int, int> run_of_leaves(int count, int runs, int index) {
  if (!std::has_single_bit(static_cast<unsigned>(runs)))
    return {static_cast<int>(int64_t{count} * index / runs),
            static_cast<int>(int64_t{count} * (index + 1) / runs)};
  std::pair run{0, count};
  for (int half = runs / 2; half > 0; half /= 2)
    ((index & half) == 0 ? run.second : run.first) = middle_of(run.first, run.second);
  return run;
}

}  // namespace

Partition::Partition(const Model& model, const comm::Mesh& mesh, bool sequence_parallel)
    : mesh_(mesh) {
  validate(mesh);
  const std::vector<ParallelRole> roles = parallel_roles(model);
  int64_t layers = 0;
  int64_t experts = 0;
  for (const ParallelRole& role : roles) {
    layers = std::max(layers, role.layer.value_or(-1) + 1);
    experts = std::max(experts, role.expert.value_or(-1) + 1);
  }
  require_plans(model, mesh, experts);
  require_divides("pp", mesh.pp, layers, "layer", "tiny");
  require_divides("ep", mesh.ep, experts, "expert", "tiny-moe");
  const int64_t layers_per_stage = std::max<int64_t>(layers / mesh.pp, 1);
  const int64_t experts_per_rank = std::max<int64_t>(experts / mesh.ep, 1);
  for (const ParallelRole& role : roles) {
    const TensorSpec& spec = model.tensors[tensors_.size()];
    Tensor& tensor = tensors_.emplace_back();
    tensor.shape = spec.grouping_shape();
    if (mesh.tp > 1 && role.split != Split::none && element_count(spec.shape) > 0)
      tensor.cut = cut_for(model, spec, role, mesh.tp);
    tensor.is_partial =
        mesh.tp > 1 && (role.partial == Partial::always ||
                        (sequence_parallel && role.partial == Partial::with_sequence_parallel));
    tensor.stage = role.is_input ? 0 : mesh.pp - 1;
    if (role.layer) tensor.stage = static_cast<int>(*role.layer / layers_per_stage);
    tensor.is_tied = role.is_tied && mesh.pp > 1;
    if (role.expert) tensor.expert_rank = static_cast<int>(*role.expert / experts_per_rank);
  }
}

bool Partition::splits_any() const {
  return std::ranges::any_of(tensors_, [](const Tensor& tensor) { return tensor.cut.has_value(); });
}

bool Partition::sums_any_over_tp() const {
  return std::ranges::any_of(tensors_, &Tensor::is_partial);
}

TensorShard Partition::first_shard(size_t tensor) const {
  const Tensor& known = tensors_[tensor];
  return known.cut ? shard_of(known.shape, *known.cut, 0) : whole_tensor(known.shape);
}

std::optional<optim::Placement> Partition::placement(size_t tensor, int rank) const {
  const Tensor& known = tensors_[tensor];
  const int stage = mesh_.index(GroupKind::pp, rank);
  const bool is_copy = known.is_tied && stage == mesh_.pp - 1;
  if ((stage != known.stage && !is_copy) ||
      (known.expert_rank && known.expert_rank != mesh_.index(GroupKind::ep, rank)))
    return std::nullopt;
  optim::Placement placement{
      known.cut ? shard_of(known.shape, *known.cut, mesh_.index(GroupKind::tp, rank))
                : whole_tensor(known.shape),
      known.is_partial, known.expert_rank.has_value()};
  if (known.is_tied) placement.tie = is_copy ? optim::Tie::copy : optim::Tie::original;
  return placement;
}

std::pair<int, int> Partition::microbatches(int count, int rank) const {
  return run_of_leaves(count, mesh_.size(GroupKind::dp_cp), mesh_.index(GroupKind::dp_cp, rank));
}

std::vector<int> Partition::leaves(size_t tensor, int rank, const GradientSource& source) const {
  const Tensor& known = tensors_[tensor];
  // The sums over tp and over stages come after the one over data, so they are the tree's top.
  int outer_ranks = known.is_partial ? mesh_.tp : 1;
  int outer = known.is_partial ? mesh_.index(GroupKind::tp, rank) : 0;
  if (known.is_tied)
    std::tie(outer_ranks, outer) = std::pair(2, mesh_.index(GroupKind::pp, rank) == 0 ? 0 : 1);
  const GroupKind data = known.expert_rank ? GroupKind::expt_dp : GroupKind::dp_cp;
  const int count = source.batching().microbatches;

  std::vector<int> leaves;
  const auto add = [&](int offset, std::pair<int, int> run) {
    for (int leaf = run.first; leaf < run.second; ++leaf) leaves.push_back(offset + leaf);
  };
  if (!source.is_trained()) {
    add(0, run_of_leaves(source.parts(tensor) * count, outer_ranks * mesh_.size(data),
                         outer * mesh_.size(data) + mesh_.index(data, rank)));
    return leaves;
  }
  // A network's leaves need their tokens, so a rank cannot take just any run.
  const auto [first, end] = run_of_leaves(source.parts(tensor), outer_ranks, outer);
  for (int part = first; part < end; ++part) add(part * count, microbatches(count, rank));
  return leaves;
}

}  // namespace optbench::workload
