#include "lib/verify/checks/trace/logical_norm.h"

namespace optbench::verify {

void LogicalNorm::add(const subject::TraceFile& file, const std::vector<double>& saved_sums) {
  double& own = partial_.of_rank[file.header.rank];
  for (size_t index = 0; index < file.tensors.size(); ++index) {
    const subject::TensorRecord& tensor = file.tensors[index];
    const subject::SavedTensor& saved = file.saved[index];
    if (tensor.frozen) continue;
    own += saved.grad_sumsq.value_or(saved_sums[index]);
    partial_.is_declared = partial_.is_declared || saved.grad_sumsq;
    if (traits(tensor.storage.grad).mantissa_bits < traits(partial_.dtype).mantissa_bits)
      partial_.dtype = tensor.storage.grad;
    std::vector<Shard>& known = tensors_[tensor.name][{tensor.extent->offset(), saved.replicas}];
    const auto is_replica = [&](const Shard& shard) {
      // An empty shard may have any offset.
      return *shard.extent == *tensor.extent ||
             (shard.before_clipping && saved.grad_sumsq && shard.extent->saved() > 0);
    };
    if (std::none_of(known.begin(), known.end(), is_replica))
      known.push_back({tensor.extent, saved_sums[index], saved.grad_sumsq, saved.clipped_sumsq});
  }
  partial_.with_replicas += own;
}

std::optional<double> LogicalNorm::whole_sum(const Shards& shards,
                                             std::optional<double> Shard::*declared) {
  const int64_t length = element_count(shards.begin()->second.front().extent->shape());
  double sum = 0;
  int64_t covered = 0;
  bool has_part = false;
  for (const auto& place : shards) {
    for (const Shard& shard : place.second) {
      const bool is_whole = shard.extent->holds_whole_shard();
      // What can be measured is not taken on trust.
      const bool trusts = shard.*declared && (!is_whole || declared == &Shard::before_clipping);
      sum += trusts ? (shard.*declared).value() : shard.saved;
      covered += trusts ? shard.extent->shard_length().value_or(length) : shard.extent->saved();
      has_part = has_part || (!trusts && !is_whole);
    }
  }
  // Whole shards may add up to more: experts can share a name without being replicas.
  return covered == length || (covered > length && !has_part) ? std::optional(sum) : std::nullopt;
}

LogicalNorm::Sums LogicalNorm::sums() const {
  Sums all = partial_;
  const auto add_to = [](std::optional<double>& total, std::optional<double> part) {
    total = total && part ? std::optional(*total + *part) : std::nullopt;
  };
  for (const auto& tensor : tensors_) {
    add_to(all.before_clipping, whole_sum(tensor.second, &Shard::before_clipping));
    add_to(all.clipped, whole_sum(tensor.second, &Shard::clipped));
    for (const auto& place : tensor.second) {
      for (const Shard& shard : place.second) all.saved += shard.saved;
    }
  }
  return all;
}

}  // namespace optbench::verify
