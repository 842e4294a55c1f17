// What one rank of a distributed optimizer allocates, and what a step sends.
#pragma once

#include <string>
#include <vector>

#include "lib/optim/distributed/buffer_layout.h"
#include "lib/optim/staged_rule.h"

namespace optbench::optim {

// The names of a step's collectives, as errors and plans show them.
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
  // What a ring sends to other ranks: (n - 1) / n of the buffer, and twice that for an all-reduce.
  size_t sent_bytes = 0;
};

// The bytes that one rank allocates in its back end's memory, and its traffic in one step.
struct RankCost {
  size_t parameters = 0;
  size_t fp8_scales = 0;
  size_t gradients = 0;
  size_t state = 0;
  // Scratch memory for ordered sums, packed sums, FP8 maxima and staged rules, used only during a
  // step.
  size_t inbox = 0;
  size_t packed = 0;
  size_t maxima = 0;
  size_t stages = 0;
  std::vector<Traffic> traffic = {};

  size_t resting() const { return parameters + fp8_scales + gradients + state; }
  size_t peak() const { return resting() + inbox + packed + maxima + stages; }
};

// `storages` has one entry for each parameter.
RankCost cost_of(const std::vector<Parameter>& parameters, const std::vector<Storage>& storages,
                 const BufferLayout& layout, const comm::Mesh& mesh, const Position& position,
                 const DistributedOptions& options);
// Adds the scratch memory and the collectives of the staged rules.
void add_stages(const StagedCost& stages, int tp, const DistributedOptions& options,
                RankCost& cost);
// Of the parameters whose rule is staged, and that the rank updates.
std::vector<TensorShare> shares_of(const std::vector<Parameter>& parameters,
                                   const std::vector<ParamGroup>& groups,
                                   const BufferLayout& layout, const Position& position);

// The bytes of the longest of a dealt bucket's slices.
size_t longest_slice_bytes(std::span<const Range> slices, DType dtype);
// The bytes that an ordered sum receives from each rank in one round, out of `part_bytes`.
size_t round_bytes(size_t part_bytes, int ranks, const DistributedOptions& options);
// How many of `length` elements a packed sum takes in one round; a multiple of `ranks`.
int64_t packed_length(int64_t length, DType dtype, int ranks, const DistributedOptions& options);
// The scales' size, rounded up to 64 bytes so that the array after them is aligned.
size_t fp8_scale_bytes(const CastGrid& grid, const Fp8Recipe& recipe);

}  // namespace optbench::optim
