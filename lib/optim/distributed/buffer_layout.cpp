#include "lib/optim/distributed/buffer_layout.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

namespace optbench::optim {
namespace {

using comm::GroupKind;

int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

int64_t state_block_of(const StateFormats& formats) {
  const auto is_scaled = [](DType dtype) { return traits(dtype).scaled_max > 0; };
  const bool any_scaled = formats.master == MasterFormat::fp16 || is_scaled(formats.exp_avg) ||
                          is_scaled(formats.exp_avg_sq);
  return any_scaled && formats.block != kPerTensor ? formats.block : 1;
}

}  // namespace

Position position_of(const comm::Mesh& mesh, int rank) {
  return {mesh.index(GroupKind::tp, rank), mesh.index(GroupKind::dp_cp, rank),
          mesh.index(GroupKind::expt_dp, rank), mesh.index(GroupKind::pp, rank)};
}

BufferLayout::BufferLayout(const std::vector<Parameter>& parameters, const comm::Mesh& mesh,
                           const StateFormats& formats, const DistributedOptions& options)
    : sharded(options.sharded), places(parameters.size()) {
  const int64_t block = sharded ? state_block_of(formats) : 1;
  const int64_t bucket_size = options.bucket_size > 0
                                  ? options.bucket_size
                                  : std::max<int64_t>(40'000'000, int64_t{1'000'000} * mesh.dp);
  std::vector<std::optional<size_t>> open_buckets;  // one for each buffer
  const auto close = [&](size_t index) {
    const std::optional<size_t> open = std::exchange(open_buckets[index], std::nullopt);
    if (!open) return;
    Range& range = buckets[*open].range;
    range.length = round_up(buffers[index].length - range.begin,
                            std::lcm<int64_t>(buffers[index].members * block, 128));
    buffers[index].length = range.begin + range.length;
  };
  const auto buffer_for = [&](const Parameter& parameter) {
    const bool is_expert = parameter.placement.is_expert && mesh.ep > 1;
    for (size_t index = 0; index < buffers.size(); ++index) {
      const Buffer& buffer = buffers[index];
      if (buffer.dtype == parameter.dtype && buffer.grad_dtype == parameter.grad_dtype &&
          buffer.is_expert == is_expert)
        return index;
    }
    buffers.push_back({parameter.dtype, parameter.grad_dtype, is_expert,
                       mesh.size(is_expert ? GroupKind::expt_dp : GroupKind::dp_cp), 0});
    open_buckets.emplace_back();
    return buffers.size() - 1;
  };

  for (size_t index = parameters.size(); index-- > 0;) {
    const Parameter& parameter = parameters[index];
    const size_t own = buffer_for(parameter);
    Buffer& buffer = buffers[own];
    // A tied weight gets a bucket of its own, so that both of its stages slice it alike.
    const bool stands_alone = parameter.placement.tie != Tie::none;
    if (stands_alone) close(own);
    if (!open_buckets[own]) {
      open_buckets[own] = buckets.size();
      buckets.push_back({own, {buffer.length, 0}});
    }
    Place& place = places[index];
    place.bucket = open_buckets[own].value();
    place.shard = parameter.placement.shard.value_or(whole_tensor(parameter.shape));
    place.range = {round_up(buffer.length, std::max<int64_t>(64, block)), place.shard.length()};
    buffer.length = place.range.begin + place.shard.room;
    if (stands_alone || buffer.length - buckets[place.bucket].range.begin >= bucket_size)
      close(own);
  }
  for (size_t index = 0; index < buffers.size(); ++index) close(index);
}

Range BufferLayout::slice_of(const Bucket& bucket, int member) const {
  if (!sharded) return bucket.range;
  const int64_t length = bucket.range.length / buffers[bucket.buffer].members;
  return {bucket.range.begin + member * length, length};
}

Range BufferLayout::owned(size_t parameter, int member) const {
  const Place& place = places[parameter];
  const Range slice = slice_of(buckets[place.bucket], member);
  const auto within = [&](int64_t at) {
    return std::clamp<int64_t>(at - place.range.begin, 0, place.range.length);
  };
  return {within(slice.begin), within(slice.begin + slice.length) - within(slice.begin)};
}

Piece BufferLayout::piece(size_t parameter, int member) const {
  const Range range = owned(parameter, member);
  return {places[parameter].shard.elements.from(range.begin), range.length};
}

bool BufferLayout::is_counted(size_t parameter, const Placement& placement,
                              const Position& position) const {
  return placement.tie != Tie::copy && (places[parameter].shard.is_split() || position.tp == 0) &&
         (sharded || buffer_of(parameter).member_at(position) == 0);
}

bool keeps_state_blocks(const TensorShard& shard, const Storage& storage) {
  return std::ranges::all_of(storage.slots.items, [&](const std::optional<SlotFormat>& format) {
    return !format || format->block == kPerTensor || shard.keeps_blocks(format->block);
  });
}

CastGrid cast_grid(const Shape& logical, const TensorShard& shard, const Fp8Recipe& recipe) {
  const BlockShape block = recipe.block(true);
  const bool is_local =
      !shard.is_split() ||
      (block.columns != kMaxElements &&
       shard.keeps_blocks(shard.cuts_columns ? block.columns
                                             : block.rows * as_matrix(logical).columns));
  return is_local ? CastGrid{shard.shape, {}, false} : CastGrid{logical, shard.elements, true};
}

}  // namespace optbench::optim
