#include "lib/optim/distributed/rank_cost.h"

#include <algorithm>
#include <map>

#include "lib/optim/exact_norms.h"
#include "lib/optim/muon.h"
#include "lib/optim/state_layout.h"

namespace optbench::optim {
namespace {

const char* group_of(const BufferLayout::Buffer& buffer) {
  return buffer.is_expert ? "expt_dp" : "dp_cp";
}

// Collectives of one name and group are counted together.
Traffic& traffic_of(const std::string& collective, const char* group, int ranks, RankCost& cost) {
  const auto entry = std::find_if(
      cost.traffic.begin(), cost.traffic.end(),
      [&](const Traffic& known) { return known.collective == collective && known.group == group; });
  return entry != cost.traffic.end() ? *entry
                                     : cost.traffic.emplace_back(Traffic{collective, group, ranks});
}

// Counts a collective over a buffer of `bytes` that is sliced evenly.
void add_traffic(const std::string& collective, const char* group, int ranks, size_t bytes,
                 RankCost& cost) {
  if (ranks == 1 || bytes == 0) return;
  Traffic& entry = traffic_of(collective, group, ranks, cost);
  const size_t total = entry.buffer_bytes += bytes;
  const bool is_one_way = collective == kGradientReduceScatter || collective == kParameterGather ||
                          collective == kMatrixGather || collective == kSumsGather;
  entry.sent_bytes = (total - total / static_cast<size_t>(ranks)) * (is_one_way ? 1 : 2);
}

// Makes the inbox large enough for a sum of `bytes` over `ranks` ranks.
void reserve_inbox(int ranks, size_t bytes, const DistributedOptions& options, RankCost& cost) {
  if (ranks == 1 || options.reduce != ReduceOrder::ordered) return;
  const auto count = static_cast<size_t>(ranks);
  cost.inbox = std::max(cost.inbox, (count - 1) * round_bytes(bytes / count, ranks, options));
}

// A member sends each other member that one's gradients, and then its own parameters. The sum is
// ordered whatever the options say, since a communicator's own takes equal parts only.
void add_dealt(const BufferLayout::Buffer& buffer, const BufferLayout::Bucket& bucket,
               const Range& own, const DistributedOptions& options, RankCost& cost) {
  if (buffer.members == 1) return;
  const auto members = static_cast<size_t>(buffer.members);
  const size_t longest = longest_slice_bytes(bucket.slices, buffer.grad_dtype);
  cost.inbox = std::max(cost.inbox, (members - 1) * round_bytes(longest, buffer.members, options));
  Traffic& reduce = traffic_of(kGradientReduceScatter, group_of(buffer), buffer.members, cost);
  reduce.buffer_bytes += byte_size(buffer.grad_dtype, bucket.range.length);
  reduce.sent_bytes += byte_size(buffer.grad_dtype, bucket.range.length - own.length);
  Traffic& gather = traffic_of(kParameterGather, group_of(buffer), buffer.members, cost);
  gather.buffer_bytes += byte_size(buffer.dtype, bucket.range.length);
  gather.sent_bytes += (members - 1) * byte_size(buffer.dtype, own.length);
}

void add_buckets(const BufferLayout& layout, const Position& position,
                 const DistributedOptions& options, RankCost& cost) {
  for (const BufferLayout::Bucket& bucket : layout.buckets) {
    const BufferLayout::Buffer& buffer = layout.buffers[bucket.buffer];
    const size_t parameters = byte_size(buffer.dtype, bucket.range.length);
    const size_t gradients = byte_size(buffer.grad_dtype, bucket.range.length);
    cost.parameters += parameters;
    cost.gradients += gradients;
    if (!bucket.slices.empty()) {
      add_dealt(buffer, bucket, layout.slice_of(bucket, buffer.member_at(position)), options, cost);
      continue;
    }
    reserve_inbox(buffer.members, gradients, options, cost);
    add_traffic(layout.sharded ? kGradientReduceScatter : kGradientAllReduce, group_of(buffer),
                buffer.members, gradients, cost);
    if (layout.sharded)
      add_traffic(kParameterGather, group_of(buffer), buffer.members, parameters, cost);
  }
}

void add_packed(const char* collective, const char* group, int ranks,
                const std::map<DType, int64_t>& lengths, const DistributedOptions& options,
                RankCost& cost) {
  for (const auto& [dtype, length] : lengths) {
    if (ranks == 1 || length == 0) continue;
    const size_t round = byte_size(dtype, packed_length(length, dtype, ranks, options));
    cost.packed = std::max(cost.packed, round);
    reserve_inbox(ranks, round, options, cost);
    add_traffic(collective, group, ranks, byte_size(dtype, ceil_div(length, ranks) * ranks), cost);
  }
}

}  // namespace

// A rank's cost leaves out the kernels' tables, the communicator's own buffers, and the host
// staging of each group (comm::kStagingBytes).
RankCost cost_of(const std::vector<Parameter>& parameters, const std::vector<Storage>& storages,
                 const BufferLayout& layout, const comm::Mesh& mesh, const Position& position,
                 const DistributedOptions& options) {
  RankCost cost;
  add_buckets(layout, position, options, cost);
  std::map<DType, int64_t> partial;
  std::map<DType, int64_t> tied;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const Parameter& parameter = parameters[index];
    const BufferLayout::Buffer& buffer = layout.buffer_of(index);
    const int64_t length = layout.owned(index, buffer.member_at(position)).length;
    cost.state += state_bytes(storages[index], parameter.shape, length);
    if (parameter.placement.is_partial_over_tp) partial[parameter.grad_dtype] += length;
    if (parameter.placement.tie != Tie::none) tied[parameter.grad_dtype] += length;
    if (!storages[index].has_fp8_param()) continue;
    const Fp8Recipe& recipe = storages[index].fp8;
    const CastGrid grid = cast_grid(parameter.shape, layout.places[index].shard, recipe);
    const size_t maxima = byte_size(DType::fp32, element_count(recipe.scale_shape(grid.shape)));
    cost.fp8_scales += fp8_scale_bytes(grid, recipe);
    cost.maxima += maxima;
    if (layout.sharded) add_traffic(kAmaxReduce, group_of(buffer), buffer.members, maxima, cost);
    if (grid.spans_tp) add_traffic(kAmaxReduce, "tp", mesh.tp, maxima, cost);
  }
  add_packed(kPartialSum, "tp", mesh.tp, partial, options, cost);
  add_packed(kTiedSum, "the first and last stage", 2, tied, options, cost);
  return cost;
}

void add_stages(const StagedCost& stages, int tp, const DistributedOptions& options,
                RankCost& cost) {
  cost.stages += stages.scratch_bytes;
  for (const StagedCost::Collective& call : stages.collectives) {
    const size_t bytes = byte_size(call.dtype, ceil_div(call.length, tp) * tp);
    if (call.is_sum) add_packed(call.name, "tp", tp, {{call.dtype, call.length}}, options, cost);
    add_traffic(call.name, "tp", tp,
                bytes * static_cast<size_t>(call.times - (call.is_sum ? 1 : 0)), cost);
  }
}

std::vector<TensorShare> shares_of(const std::vector<Parameter>& parameters,
                                   const std::vector<ParamGroup>& groups,
                                   const BufferLayout& layout, const Position& position) {
  std::vector<TensorShare> shares;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const Parameter& parameter = parameters[index];
    if (std::optional<TensorShare> share =
            layout.share(index, parameter, groups[parameter.group].values, position))
      shares.push_back(std::move(*share));
  }
  return shares;
}

size_t longest_slice_bytes(std::span<const Range> slices, DType dtype) {
  return byte_size(dtype, std::ranges::max(slices, {}, &Range::length).length);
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
