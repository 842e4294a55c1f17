#include "lib/optim/staged_rule.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/optim/adafactor.h"
#include "lib/optim/muon.h"

namespace optbench::optim {
namespace {

// Each function is given the shares of its own rule only.
struct StagedRuleEntry {
  Algorithm algorithm;
  void (*add_cost)(std::span<const TensorShare>, const Options&, StagedCost&);
  std::unique_ptr<StagedRule> (*make)(backend::Backend&, std::span<const TensorShare>,
                                      const Options&);
};

constexpr std::array kStagedRules{
    StagedRuleEntry{Algorithm::muon, &add_muon_cost, &make_muon},
    StagedRuleEntry{Algorithm::adafactor, &add_adafactor_cost, &make_adafactor}};

std::vector<TensorShare> shares_under(Algorithm algorithm, std::span<const TensorShare> shares) {
  std::vector<TensorShare> own;
  std::ranges::copy_if(shares, std::back_inserter(own), [&](const TensorShare& share) {
    return share.values.algorithm == algorithm;
  });
  return own;
}

// Ranks find one another's shards by their places in the group, so each must hold that of its own.
bool is_shard_of_rank(const TensorShare& share) {
  const ElementMap& map = share.shard.elements;
  const int64_t length = element_count(share.shape);
  if (map.stride <= 0 || length % map.stride != 0) return false;
  const ElementMap expected = share.elements_of(share.tp_rank);
  return map.base == expected.base && map.first == 0 &&
         share.shard.length() == length / map.stride * expected.run &&
         share.shard.room == length / map.stride * share.shard.pitch;
}

}  // namespace

TensorShare share_of(const Parameter& parameter, const Hyperparameters& values, int tp_rank,
                     int tp_ranks) {
  TensorShare share{parameter.name,
                    values,
                    parameter.shape,
                    parameter.matrices.value_or(matrix_layout_of(parameter.shape)),
                    whole_tensor(parameter.shape),
                    tp_rank,
                    tp_ranks};
  if (tp_ranks > 1 && parameter.placement.shard) share.shard = *parameter.placement.shard;
  try {
    validate(share.matrices, element_count(share.shape));
    if (share.shard.is_split() && !is_shard_of_rank(share))
      throw InputError(fmt::format("{} needs the shard that shard_of gives tp rank {}",
                                   rule_of(values).title, tp_rank));
  } catch (const InputError& error) {
    throw InputError(fmt::format("parameter {}: {}", quote(parameter.name), error.what()));
  }
  return share;
}

StagedCost staged_cost(std::span<const TensorShare> shares, const Options& options) {
  StagedCost cost;
  for (const StagedRuleEntry& entry : kStagedRules) {
    const std::vector<TensorShare> own = shares_under(entry.algorithm, shares);
    if (!own.empty()) entry.add_cost(own, options, cost);
  }
  return cost;
}

std::unique_ptr<StagedRule> make_staged_rule(Algorithm algorithm, backend::Backend& backend,
                                             std::span<const TensorShare> shares,
                                             const Options& options) {
  for (const StagedRuleEntry& entry : kStagedRules) {
    if (entry.algorithm == algorithm)
      return entry.make(backend, shares_under(algorithm, shares), options);
  }
  throw std::logic_error("the rule has a kernel, but no stages");
}

void append_passes(const ManagedTensor& managed, const kernels::TensorWork& tensor,
                   const StagedRule& rule, std::vector<kernels::TensorWork>& passes) {
  using kernels::Codec;
  kernels::TensorWork advance = tensor;
  advance.param = rule.directions_of(managed.share.value());
  advance.state[kernels::kWeight] = {};
  advance.formats.param = Codec::fp32;
  advance.formats.master = Codec::none;

  kernels::TensorWork descend = tensor;
  descend.formats.grad = Codec::fp32;
  std::ranges::fill(descend.formats.moment, Codec::none);
  std::ranges::fill(std::span(descend.state).subspan(kernels::kFirstMoment), kernels::StateArray{});
  rule.share_moments(managed, advance, descend);

  for (kernels::TensorWork* pass : {&advance, &descend}) {
    pass->is_staged = false;
    kernels::Formats& formats = pass->formats;
    if (!is_scaled(formats.master) &&
        std::ranges::none_of(formats.moment, [](Codec codec) { return is_scaled(codec); }))
      formats.scaling = kernels::Scaling::none;
    passes.push_back(*pass);
  }
}

}  // namespace optbench::optim
