// The reference optimizer's state for a run of one tensor's elements, as decoded values.
#pragma once

#include <cstdint>
#include <span>

#include "lib/core/host/float_buffer.h"
#include "lib/core/precision.h"
#include "lib/core/tensor_shard.h"
#include "lib/reference/update_rules.h"

namespace optbench::reference {

// Slots that the storage lacks are empty.
using StateView = PerSlot<std::span<const float>>;

// Keys stochastic rounding.
struct Position {
  uint64_t seed = 0;
  uint64_t tensor = 0;
  int64_t step = 0;
  ElementMap elements = {};  // they start a block
};

// An update is assign, advance, store. Between the last two, the values are unrounded. An FP8
// parameter is left as it was: its scales span more than one run (see fp8.h).
class StoredState {
 public:
  // A fresh state for weights that the parameter's dtype holds exactly.
  void start(const Storage& storage, std::span<const float> weights, float tensor_amax);
  void assign(const Storage& storage, const StateView& state);
  void advance(const Update& update, std::span<const float> grad);
  // `tensor_amax`: the largest finite unrounded magnitudes, for slots with one scale per tensor.
  void store(const Position& position, const PerSlot<float>& tensor_amax);

  std::span<const float> operator[](Slot slot) const { return values_[slot]; }
  StateView view() const;

 private:
  Storage storage_;
  PerSlot<FloatBuffer> values_;
};

}  // namespace optbench::reference
