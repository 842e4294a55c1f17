#include "lib/optim/distributed/buffer_layout.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <queue>
#include <utility>

#include "lib/optim/muon.h"

namespace optbench::optim {
namespace {

using comm::GroupKind;

int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

int64_t state_block_of(const StateFormats& formats) {
  const auto is_scaled = [](DType dtype) { return traits(dtype).scaled_max > 0; };
  const bool any_scaled = formats.master == MasterFormat::fp16 || is_scaled(formats.exp_avg) ||
                          is_scaled(formats.exp_avg_sq);
  return any_scaled && formats.scale_block() != kPerTensor ? formats.scale_block() : 1;
}

// It depends on the logical tensor alone, so all ranks of a tp group deal alike.
double dealing_cost(const Parameter& parameter, const Storage& storage) {
  const int64_t length = element_count(parameter.shape);
  if (storage.rule().reach != Reach::matrix) return static_cast<double>(length);
  return iteration_work(share_of(parameter, {}).matrices);
}

}  // namespace

Position position_of(const comm::Mesh& mesh, int rank) {
  return {mesh.index(GroupKind::tp, rank), mesh.index(GroupKind::dp_cp, rank),
          mesh.index(GroupKind::expt_dp, rank), mesh.index(GroupKind::pp, rank)};
}

BufferLayout::BufferLayout(const std::vector<Parameter>& parameters, const comm::Mesh& mesh,
                           const StateFormats& formats, const DistributedOptions& options,
                           const std::vector<Storage>& storages)
    : sharded(options.sharded), tp(mesh.tp), places(parameters.size()) {
  const int64_t block = sharded ? state_block_of(formats) : 1;
  // Megatron uses buckets only with overlap, and pads only sharded buffers. Here both always apply,
  // so that there is one layout.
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

  const int64_t alignment = std::max<int64_t>(64, block);
  DealtTensors dealt;
  for (size_t index = parameters.size(); index-- > 0;) {
    const Parameter& parameter = parameters[index];
    const size_t own = buffer_for(parameter, mesh);
    open_buckets.resize(buffers.size());
    Buffer& buffer = buffers[own];
    // A tied weight gets a bucket of its own, so that both of its stages slice it alike.
    const bool stands_alone = parameter.placement.tie != Tie::none;
    Place& place = places[index];
    place.shard = parameter.placement.shard.value_or(whole_tensor(parameter.shape));
    if (sharded && !storages.empty() && is_staged(storages[index].rule())) {
      dealt[{own, stands_alone ? 1 + index : 0}].push_back(index);
      continue;
    }
    if (stands_alone) close(own);
    if (!open_buckets[own]) {
      open_buckets[own] = buckets.size();
      buckets.push_back({own, {buffer.length, 0}});
    }
    place.bucket = open_buckets[own].value();
    place.range = {round_up(buffer.length, alignment), place.shard.length()};
    buffer.length = place.range.begin + place.shard.room;
    if (stands_alone || buffer.length - buckets[place.bucket].range.begin >= bucket_size)
      close(own);
  }
  for (size_t index = 0; index < buffers.size(); ++index) close(index);

  choose_owners(parameters, storages, dealt, mesh);
  for (const auto& [key, tensors] : dealt) add_dealt_bucket(key.first, tensors, alignment);
}

size_t BufferLayout::buffer_for(const Parameter& parameter, const comm::Mesh& mesh) {
  const bool is_expert = parameter.placement.is_expert && mesh.ep > 1;
  for (size_t index = 0; index < buffers.size(); ++index) {
    const Buffer& buffer = buffers[index];
    if (buffer.dtype == parameter.dtype && buffer.grad_dtype == parameter.grad_dtype &&
        buffer.is_expert == is_expert)
      return index;
  }
  buffers.push_back({parameter.dtype, parameter.grad_dtype, is_expert,
                     mesh.size(is_expert ? GroupKind::expt_dp : GroupKind::dp_cp), 0});
  return buffers.size() - 1;
}

void BufferLayout::choose_owners(const std::vector<Parameter>& parameters,
                                 const std::vector<Storage>& storages, const DealtTensors& dealt,
                                 const comm::Mesh& mesh) {
  // The dense buffers share their members' loads, and so do the experts'.
  for (const bool is_expert : {false, true}) {
    std::vector<size_t> together;
    for (const auto& [key, tensors] : dealt) {
      if (buffers[key.first].is_expert == is_expert)
        together.insert(together.end(), tensors.begin(), tensors.end());
    }
    deal(parameters, storages, together,
         mesh.size(is_expert ? GroupKind::expt_dp : GroupKind::dp_cp));
  }
}

void BufferLayout::deal(const std::vector<Parameter>& parameters,
                        const std::vector<Storage>& storages, const std::vector<size_t>& dealt,
                        int members) {
  if (dealt.empty()) return;
  // Both stages of a tied weight must choose the same owner, so that is always the first member.
  double tied_load = 0;
  std::vector<std::pair<double, size_t>> dearest_first;
  for (const size_t index : dealt) {
    const double cost = dealing_cost(parameters[index], storages[index]);
    places[index].owner = 0;
    if (parameters[index].placement.tie == Tie::none) {
      dearest_first.emplace_back(-cost, index);
    } else {
      tied_load += cost;
    }
  }
  std::ranges::sort(dearest_first);
  using Load = std::pair<double, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int member = 0; member < members; ++member)
    loads.emplace(member == 0 ? tied_load : 0, member);
  for (const auto& [negated_cost, index] : dearest_first) {
    const auto [load, member] = loads.top();
    loads.pop();
    loads.emplace(load - negated_cost, member);
    places[index].owner = member;
  }
}

// The slices differ in length. Padding them to the longest would multiply the buffer where there
// are more ranks than matrices.
void BufferLayout::add_dealt_bucket(size_t buffer, std::vector<size_t> dealt, int64_t alignment) {
  std::ranges::stable_sort(dealt, {}, [&](size_t index) { return places[index].owner; });
  int64_t& end = buffers[buffer].length;
  Bucket bucket{buffer, {end, 0}};
  auto next = dealt.begin();
  for (int member = 0; member < buffers[buffer].members; ++member) {
    const int64_t begin = end;
    for (; next != dealt.end() && places[*next].owner == member; ++next) {
      Place& place = places[*next];
      place.bucket = buckets.size();
      place.range = {end, place.shard.length()};
      end += round_up(place.shard.room, alignment);
    }
    bucket.slices.push_back({begin, end - begin});
  }
  bucket.range.length = end - bucket.range.begin;
  buckets.push_back(std::move(bucket));
}

Range BufferLayout::slice_of(const Bucket& bucket, int member) const {
  if (!sharded) return bucket.range;
  if (!bucket.slices.empty()) return bucket.slices[static_cast<size_t>(member)];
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

std::optional<TensorShare> BufferLayout::share(size_t index, const Parameter& parameter,
                                               const Hyperparameters& values,
                                               const Position& position) const {
  const int member = buffer_of(index).member_at(position);
  if (!is_staged(rule_of(values)) || places[index].owner.value_or(member) != member)
    return std::nullopt;
  return share_of(parameter, values, position.tp, tp);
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
