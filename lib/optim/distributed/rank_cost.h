// What one rank of a distributed optimizer allocates, and what a step sends.
#pragma once

#include <string>
#include <vector>

#include "lib/optim/distributed/buffer_layout.h"

namespace optbench::optim {

// The collectives of a step, as errors and plans name them.
inline constexpr const char* kGradientReduceScatter = "the gradient reduce-scatter";
inline constexpr const char* kGradientAllReduce = "the gradient all-reduce";
inline constexpr const char* kPartialSum = "the sum of partial gradients";
inline constexpr const char* kTiedSum = "the sum of tied gradients";
inline constexpr const char* kAmaxReduce = "the FP8 amax reduction";
inline constexpr const char* kParameterGather = "the parameter all-gather";

struct Traffic {
  std::string collective;
  std::string group;
  int ranks = 1;
  size_t buffer_bytes = 0;
  // To other ranks, by a ring: (n - 1) / n of the buffer, and twice that for an all-reduce.
  size_t sent_bytes = 0;
};

// Bytes in the back end's memory.
struct RankCost {
  size_t parameters = 0;
  size_t fp8_scales = 0;
  size_t gradients = 0;
  size_t state = 0;
  // Used during a step only.
  size_t inbox = 0;
  size_t packed = 0;
  size_t maxima = 0;
  std::vector<Traffic> traffic = {};

  size_t resting() const { return parameters + fp8_scales + gradients + state; }
  size_t peak() const { return resting() + inbox + packed + maxima; }
};

// `storages` has one for each parameter.
RankCost cost_of(const std::vector<Parameter>& parameters, const std::vector<Storage>& storages,
                 const BufferLayout& layout, const comm::Mesh& mesh, const Position& position,
                 const DistributedOptions& options);

// What an ordered sum takes from each of `ranks` at a time, of parts with `part_bytes`.
size_t round_bytes(size_t part_bytes, int ranks, const DistributedOptions& options);
// How many of `length` scattered elements a packed sum takes at a time; a multiple of `ranks`.
int64_t packed_length(int64_t length, DType dtype, int ranks, const DistributedOptions& options);
// With room to align the next.
size_t fp8_scale_bytes(const CastGrid& grid, const Fp8Recipe& recipe);

}  // namespace optbench::optim
