#include "lib/optim/distributed/gradient_finaliser.h"

#include "lib/comm/host_values.h"
#include "lib/core/errors.h"
#include "lib/optim/state_layout.h"

namespace optbench::optim {

GradientFinaliser::GradientFinaliser(const RankBuffers& rank) : rank_(rank), sums_(rank) {
  for (size_t index = 0; index < rank.parameters.size(); ++index) {
    const Parameter& parameter = rank.parameters[index];
    const GroupSum::Values piece{rank.owned_gradient(index), parameter.grad_dtype,
                                 rank.owned(index).length};
    if (parameter.placement.is_partial_over_tp) partial_.push_back(piece);
    if (parameter.placement.tie != Tie::none) tied_.push_back(piece);
  }
}

void GradientFinaliser::run_all() {
  // divisor() may throw, so it is called before any gradient changes.
  const int64_t count = divisor();
  sum_over_data_parallel();
  sum_over_tensor_parallel();
  sum_tied_embeddings();
  scale(1 / static_cast<double>(count));
}

void GradientFinaliser::sum_over_data_parallel() {
  for (const BufferLayout::Bucket& bucket : rank_.layout.buckets) {
    const BufferLayout::Buffer& buffer = rank_.layout.buffers[bucket.buffer];
    const GroupSum::Values values{rank_.gradients_at(bucket.buffer, bucket.range.begin),
                                  buffer.grad_dtype, bucket.range.length};
    if (buffer.members == 1) continue;
    const backend::ProfilerRange range(
        *rank_.backend, rank_.layout.sharded ? "optbench reduce_scatter" : "optbench all_reduce");
    if (!bucket.slices.empty()) {
      sums_.reduce_slices(rank_.group_of(buffer), kGradientReduceScatter,
                          rank_.gradients_at(bucket.buffer, 0), buffer.grad_dtype, bucket.slices);
    } else if (rank_.layout.sharded) {
      sums_.reduce_scatter(rank_.group_of(buffer), kGradientReduceScatter, values);
    } else {
      sums_.all_reduce(rank_.group_of(buffer), kGradientAllReduce, values);
    }
  }
}

void GradientFinaliser::sum_over_tensor_parallel() {
  if (partial_.empty()) return;
  const backend::ProfilerRange range(*rank_.backend, "optbench gradients");
  sums_.all_reduce_packed(*rank_.groups.tp, kPartialSum, partial_);
}

void GradientFinaliser::sum_tied_embeddings() {
  if (!rank_.groups.embedding) return;
  const backend::ProfilerRange range(*rank_.backend, "optbench gradients");
  sums_.all_reduce_packed(*rank_.groups.embedding, kTiedSum, tied_);
}

void GradientFinaliser::scale(double factor) {
  if (factor == 1) return;
  const backend::ProfilerRange range(*rank_.backend, "optbench gradients");
  for (const BufferLayout::Bucket& bucket : rank_.layout.buckets) {
    const BufferLayout::Buffer& buffer = rank_.layout.buffers[bucket.buffer];
    const Range slice = rank_.layout.slice_of(bucket, buffer.member_at(rank_.position));
    rank_.backend->accumulate({codec_of(buffer.grad_dtype),
                               rank_.gradients_at(bucket.buffer, slice.begin), nullptr,
                               slice.length, static_cast<float>(factor)});
  }
}

int64_t GradientFinaliser::divisor() {
  const DistributedOptions& options = rank_.options;
  if (!options.per_token_loss)
    return options.microbatches > 0 ? options.microbatches : rank_.groups.dp_cp->size();
  const bool counts = rank_.position.tp == 0 && rank_.position.stage == rank_.groups.mesh.pp - 1;
  int64_t total = 0;
  for (const int64_t tokens : comm::gather_values(*rank_.groups.world, "the token count",
                                                  counts ? tokens_.value_or(-1) : 0)) {
    if (tokens < 0)
      throw InputError(
          "a per-token loss needs set_token_count on the last stage, before each step");
    total += tokens;
  }
  return std::max<int64_t>(total, 1);
}

}  // namespace optbench::optim
