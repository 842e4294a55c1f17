// Random bits as a pure function of what they are for and of an element's index.
#pragma once

#include <cstdint>
#include <span>

#include "lib/core/tensor_shard.h"

namespace optbench::reference {

// What a stream is used for. Changing a number changes the stream, and so the digests.
enum class Purpose : uint8_t {
  weight_rounding = 0,
  first_moment_rounding = 1,  // a rule's further moments take the numbers after it
  weight_radius = 16,
  weight_angle = 17,
  weight_kind = 18,
  gradient_radius = 32,
  gradient_angle = 33,
  spread_radius = 34,
  spread_angle = 35,
  live_rows = 36,
  gradient_kind = 37,
  bursts = 38,
  signal_radius = 39,
  signal_angle = 40,
  gradient_part = 41,
  token_counts = 42,
  batch_radius = 48,
  batch_angle = 49,
  batch_tokens = 50,
  language = 51,
  resampled_steps = 52,
};

class RandomStream {
 public:
  RandomStream(uint64_t seed, Purpose purpose, uint64_t tensor, uint64_t step,
               uint64_t microbatch = 0);

  // The same stream, indexed by a piece's own elements instead of the logical tensor's.
  RandomStream through(const ElementMap& elements) const;

  uint32_t at(int64_t index) const;
  void fill(int64_t first, std::span<uint32_t> bits) const;

  // The draws of stochastic rounding. They are another, cheaper function of the same key and index.
  void fill_draws(int64_t first, std::span<uint16_t> draws) const;

 private:
  uint64_t key_ = 0;
  ElementMap elements_;
};

}  // namespace optbench::reference
