#include "lib/optim/distributed/group_sum.h"

#include <algorithm>
#include <utility>

#include "lib/comm/staged.h"
#include "lib/optim/state_layout.h"

namespace optbench::optim {
namespace {

comm::Reduction sum_of(DType dtype) {
  if (dtype == DType::fp32) return comm::Reduction::sum_fp32;
  return dtype == DType::bf16 ? comm::Reduction::sum_bf16 : comm::Reduction::sum_fp16;
}

// Calls visit(parts) for each round of a transfer. parts[i] is the stretch of member i's slice that
// the round moves, and is empty once a short slice has ended.
template <class Visit>
void for_each_round(const comm::Communicator& group, std::span<const Range> slices,
                    std::byte* buffer, DType dtype, const DistributedOptions& options,
                    Visit visit) {
  const size_t longest = longest_slice_bytes(slices, dtype);
  size_t round = round_bytes(longest, group.size(), options);
  if (group.kind() != "nccl") round = std::min(round, comm::kHostRoundBytes);
  for (size_t at = 0; at < longest; at += round) {
    std::vector<comm::Message> parts;
    for (const Range& slice : slices) {
      const size_t bytes = byte_size(dtype, slice.length);
      const size_t done = std::min(at, bytes);
      parts.push_back({static_cast<int>(parts.size()),
                       buffer + byte_size(dtype, slice.begin) + done,
                       std::min(round, bytes - done)});
    }
    visit(parts);
  }
}

// Sums the ranks' copies of a stretch as a pairwise tree, in place, and returns the copy that holds
// the sum. Addition commutes, so that can be `own` whenever `own` is among them.
// NOLINTNEXTLINE(misc-no-recursion): as deep as the logarithm of the ranks
void* add_up(backend::Backend& backend, DType dtype, std::span<const comm::Message> copies,
             const void* own) {
  if (copies.size() == 1) return copies.front().data;
  const size_t middle = (copies.size() + 1) / 2;
  void* sums = add_up(backend, dtype, copies.first(middle), own);
  void* addends = add_up(backend, dtype, copies.subspan(middle), own);
  if (addends == own) std::swap(sums, addends);
  backend.accumulate({codec_of(dtype), sums, addends,
                      static_cast<int64_t>(copies.front().bytes / byte_size(dtype, 1))});
  return sums;
}

}  // namespace

GroupSum::GroupSum(const RankBuffers& rank)
    : backend_(*rank.backend),
      options_(rank.options),
      inbox_(backend_.allocate(rank.cost.inbox)),
      packed_(backend_.allocate(rank.cost.packed)) {}

void GroupSum::reduce_scatter(comm::Communicator& group, const char* what, const Values& values) {
  const int ranks = group.size();
  const int64_t part_length = values.length / ranks;
  if (ranks == 1 || part_length == 0) return;
  if (options_.reduce == ReduceOrder::native)
    return group.reduce_scatter(what, values.data, static_cast<size_t>(part_length),
                                sum_of(values.dtype));
  std::vector<Range> parts;
  for (int64_t begin = 0; begin < values.length; begin += part_length)
    parts.push_back({begin, part_length});
  reduce_slices(group, what, values.data, values.dtype, parts);
}

// Each rank collects every rank's copy of its own slice, so that it can add them in a fixed order.
void GroupSum::reduce_slices(comm::Communicator& group, const char* what, std::byte* buffer,
                             DType dtype, std::span<const Range> slices) {
  for_each_round(group, slices, buffer, dtype, options_, [&](std::span<const comm::Message> parts) {
    const comm::Message& own = parts[static_cast<size_t>(group.rank())];
    std::vector<comm::Message> sends;
    std::vector<comm::Message> receives;
    for (const comm::Message& part : parts) {
      if (part.peer == own.peer) continue;
      if (part.bytes > 0) sends.push_back(part);
      if (own.bytes > 0)
        receives.push_back({part.peer, inbox_.get() + receives.size() * own.bytes, own.bytes});
    }
    group.exchange(what, sends, receives);
    if (own.bytes == 0) return;
    std::vector<comm::Message> copies = std::move(receives);
    copies.insert(copies.begin() + own.peer, own);
    add_up(backend_, dtype, copies, own.data);
  });
}

void gather_slices(comm::Communicator& group, const char* what, std::byte* buffer, DType dtype,
                   std::span<const Range> slices, const DistributedOptions& options) {
  for_each_round(group, slices, buffer, dtype, options, [&](std::span<const comm::Message> parts) {
    const comm::Message& own = parts[static_cast<size_t>(group.rank())];
    std::vector<comm::Message> sends;
    std::vector<comm::Message> receives;
    for (const comm::Message& part : parts) {
      if (part.peer == own.peer) continue;
      if (own.bytes > 0) sends.push_back({part.peer, own.data, own.bytes});
      if (part.bytes > 0) receives.push_back(part);
    }
    group.exchange(what, sends, receives);
  });
}

void GroupSum::all_reduce(comm::Communicator& group, const char* what, const Values& values) {
  if (group.size() == 1 || values.length == 0) return;
  if (options_.reduce == ReduceOrder::native)
    return group.all_reduce(what, values.data, static_cast<size_t>(values.length),
                            sum_of(values.dtype));
  reduce_scatter(group, what, values);
  group.all_gather(what, values.data, byte_size(values.dtype, values.length / group.size()));
}

void GroupSum::all_reduce_packed(comm::Communicator& group, const char* what,
                                 std::span<const Values> arrays) {
  if (group.size() == 1) return;
  for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16})
    all_reduce_alike(group, what, dtype, arrays);
}

void GroupSum::all_reduce_alike(comm::Communicator& group, const char* what, DType dtype,
                                std::span<const Values> arrays) {
  int64_t total = 0;
  for (const Values& array : arrays) total += array.dtype == dtype ? array.length : 0;
  const int64_t capacity = packed_length(total, dtype, group.size(), options_);
  std::vector<Values> in_round;
  int64_t filled = 0;
  const auto flush = [&] {
    const int64_t padded = ceil_div(filled, group.size()) * group.size();
    backend_.clear(packed_.get() + byte_size(dtype, filled), byte_size(dtype, padded - filled));
    all_reduce(group, what, {packed_.get(), dtype, padded});
    const std::byte* next = packed_.get();
    for (const Values& part : in_round) {
      backend_.copy(next, byte_size(dtype, part.length), part.data);
      next += byte_size(dtype, part.length);
    }
    in_round.clear();
    filled = 0;
  };
  for (const Values& array : arrays) {
    for (int64_t at = 0; array.dtype == dtype && at < array.length;) {
      const Values part{array.data + byte_size(dtype, at), dtype,
                        std::min(array.length - at, capacity - filled)};
      backend_.copy(part.data, byte_size(dtype, part.length),
                    packed_.get() + byte_size(dtype, filled));
      in_round.push_back(part);
      at += part.length;
      filled += part.length;
      if (filled == capacity) flush();
    }
  }
  if (filled > 0) flush();
}

}  // namespace optbench::optim
