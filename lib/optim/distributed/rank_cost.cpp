#include "lib/optim/distributed/rank_cost.h"

#include <algorithm>
#include <map>

#include "lib/optim/state_layout.h"

namespace optbench::optim {
namespace {

class CostBuilder {
 public:
  CostBuilder(const BufferLayout& layout, const comm::Mesh& mesh, const DistributedOptions& options)
      : layout_(layout), mesh_(mesh), options_(options) {}

  void add_buckets() {
    for (const BufferLayout::Bucket& bucket : layout_.buckets) {
      const BufferLayout::Buffer& buffer = layout_.buffers[bucket.buffer];
      const size_t parameters = byte_size(buffer.dtype, bucket.range.length);
      const size_t gradients = byte_size(buffer.grad_dtype, bucket.range.length);
      cost.parameters += parameters;
      cost.gradients += gradients;
      add_sum(layout_.sharded ? kGradientReduceScatter : kGradientAllReduce, group_of(buffer),
              buffer.members, gradients);
      if (layout_.sharded)
        add_traffic(kParameterGather, group_of(buffer), buffer.members, parameters);
    }
  }

  void add_fp8(const Shape& shape, size_t parameter, const Fp8Recipe& recipe) {
    const CastGrid grid = cast_grid(shape, layout_.places[parameter].shard, recipe);
    const size_t maxima = byte_size(DType::fp32, element_count(recipe.scale_shape(grid.shape)));
    cost.fp8_scales += fp8_scale_bytes(grid, recipe);
    cost.maxima += maxima;
    const BufferLayout::Buffer& buffer = layout_.buffer_of(parameter);
    if (layout_.sharded) add_traffic(kAmaxReduce, group_of(buffer), buffer.members, maxima);
    if (grid.spans_tp) add_traffic(kAmaxReduce, "tp", mesh_.tp, maxima);
  }

  void add_packed(const char* collective, const char* group, int ranks,
                  const std::map<DType, int64_t>& lengths) {
    for (const auto& [dtype, length] : lengths) {
      if (ranks == 1 || length == 0) continue;
      const size_t round = byte_size(dtype, packed_length(length, dtype, ranks, options_));
      cost.packed = std::max(cost.packed, round);
      add_inbox(ranks, round);
      add_traffic(collective, group, ranks, byte_size(dtype, ceil_div(length, ranks) * ranks));
    }
  }

  RankCost finish() && {
    for (Traffic& entry : cost.traffic) {
      const bool is_one_way =
          entry.collective == kGradientReduceScatter || entry.collective == kParameterGather;
      const auto ranks = static_cast<size_t>(entry.ranks);
      entry.sent_bytes = (entry.buffer_bytes - entry.buffer_bytes / ranks) * (is_one_way ? 1 : 2);
    }
    return std::move(cost);
  }

  RankCost cost;

 private:
  static const char* group_of(const BufferLayout::Buffer& buffer) {
    return buffer.is_expert ? "expt_dp" : "dp_cp";
  }

  void add_inbox(int ranks, size_t bytes) {
    if (ranks == 1 || options_.reduce != ReduceOrder::ordered) return;
    const auto count = static_cast<size_t>(ranks);
    cost.inbox = std::max(cost.inbox, count * round_bytes(bytes / count, ranks, options_));
  }

  void add_sum(const char* collective, const char* group, int ranks, size_t bytes) {
    add_inbox(ranks, bytes);
    add_traffic(collective, group, ranks, bytes);
  }

  void add_traffic(const char* collective, const char* group, int ranks, size_t bytes) {
    if (ranks == 1 || bytes == 0) return;
    auto entry = std::find_if(cost.traffic.begin(), cost.traffic.end(), [&](const Traffic& known) {
      return known.collective == collective && known.group == group;
    });
    if (entry == cost.traffic.end()) entry = cost.traffic.insert(entry, {collective, group, ranks});
    entry->buffer_bytes += bytes;
  }

  const BufferLayout& layout_;
  const comm::Mesh& mesh_;
  const DistributedOptions& options_;
};

}  // namespace

RankCost cost_of(const std::vector<Parameter>& parameters, const std::vector<Storage>& storages,
                 const BufferLayout& layout, const comm::Mesh& mesh, const Position& position,
                 const DistributedOptions& options) {
  CostBuilder builder(layout, mesh, options);
  builder.add_buckets();
  std::map<DType, int64_t> partial;
  std::map<DType, int64_t> tied;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const Parameter& parameter = parameters[index];
    const int64_t length = layout.owned(index, layout.buffer_of(index).member_at(position)).length;
    builder.cost.state += state_bytes(storages[index], length);
    if (storages[index].has_fp8_param())
      builder.add_fp8(parameter.shape, index, storages[index].fp8);
    if (parameter.placement.is_partial_over_tp) partial[parameter.grad_dtype] += length;
    if (parameter.placement.tie != Tie::none) tied[parameter.grad_dtype] += length;
  }
  builder.add_packed(kPartialSum, "tp", mesh.tp, partial);
  builder.add_packed(kTiedSum, "the first and last stage", 2, tied);
  return std::move(builder).finish();
}

size_t round_bytes(size_t part_bytes, int ranks, const DistributedOptions& options) {
  return std::min(
      part_bytes,
      std::max<size_t>(options.transfer_bytes / static_cast<size_t>(ranks) / 64, 1) * 64);
}

int64_t packed_length(int64_t length, DType dtype, int ranks, const DistributedOptions& options) {
  const size_t part = round_bytes(byte_size(dtype, ceil_div(length, ranks)), ranks, options);
  return static_cast<int64_t>(part / byte_size(dtype, 1)) * ranks;
}

size_t fp8_scale_bytes(const CastGrid& grid, const Fp8Recipe& recipe) {
  const int64_t each = recipe.scaling == Fp8Scaling::mxfp8 ? 1 : 4;
  return static_cast<size_t>(ceil_div(each * element_count(recipe.scale_shape(grid.shape)), 64) *
                             64);
}

}  // namespace optbench::optim
