#include "lib/optim/distributed/fp8_shards.h"

namespace optbench::optim {

using kernels::ShardPass;

Fp8Shards::Fp8Shards(const RankBuffers& rank, const std::vector<ManagedTensor*>& tensors)
    : rank_(rank), maxima_(rank.backend->allocate(rank.cost.maxima)) {
  auto* next = reinterpret_cast<uint32_t*>(maxima_.get());
  for (Segment& segment : segments_) {
    segment.first = next;
    for (size_t index = 0; index < tensors.size(); ++index) {
      const ManagedTensor& tensor = *tensors[index];
      if (!tensor.cast) continue;
      const CastGrid grid = cast_grid(rank.parameters[index].shape, rank.layout.places[index].shard,
                                      tensor.storage.fp8);
      if (grid.spans_tp != segment.spans_tp ||
          rank.layout.buffer_of(index).is_expert != segment.is_expert)
        continue;
      const int64_t blocks = element_count(tensor.storage.fp8.scale_shape(grid.shape));
      casts_.push_back({index,
                        {*tensor.cast, index_map_of(tensor.piece.value().in_grid),
                         tensor.work.length, next, blocks}});
      next += blocks;
    }
    segment.count = static_cast<size_t>(next - segment.first);
  }
}

void Fp8Shards::measure(const std::function<bool(size_t parameter)>& is_due) {
  rank_.backend->clear(maxima_.get(), rank_.cost.maxima);
  for (const Cast& cast : casts_) {
    if (is_due(cast.parameter)) rank_.backend->cast_shard(cast.work, ShardPass::measure);
  }
  for (const Segment& segment : segments_) {
    const auto reduce_over = [&](comm::Communicator& group) {
      if (segment.count > 0 && group.size() > 1)
        group.all_reduce(kAmaxReduce, segment.first, segment.count, comm::Reduction::max_uint32);
    };
    if (rank_.layout.sharded)
      reduce_over(segment.is_expert ? *rank_.groups.expt_dp : *rank_.groups.dp_cp);
    if (segment.spans_tp) reduce_over(*rank_.groups.tp);
  }
}

void Fp8Shards::cast(const std::function<bool(size_t parameter)>& is_due) {
  if (casts_.empty()) return;
  const backend::ProfilerRange range(*rank_.backend, "optbench cast");
  measure(is_due);
  for (const Cast& cast : casts_) {
    if (!is_due(cast.parameter)) continue;
    rank_.backend->cast_shard(cast.work, ShardPass::scale);
    rank_.backend->cast_shard(cast.work, ShardPass::quantise);
  }
}

void Fp8Shards::remember_masters() {
  measure([](size_t) { return true; });
  for (const Cast& cast : casts_) rank_.backend->cast_shard(cast.work, ShardPass::remember);
}

}  // namespace optbench::optim
