// What a trace file says of its whole tensors and of the job around the step, beyond the sample.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/core/io/json.h"
#include "lib/core/precision.h"
#include "lib/step/arithmetic.h"

namespace optbench::subject {

inline constexpr int64_t kSummedBlock = 256;

// Sums over one block of a slot, in which each place counts with a share from 0.5 to 1.
struct BlockSums {
  Slot slot = Slot::param;
  int64_t block = 0;  // within the shard
  double expected = 0;
  double actual = 0;
  // Of magnitudes: those of the values before the step, and of the terms that it adds to them.
  double held = 0;
  double change = 0;
};

// A slot's sums over all its blocks, and that of its magnitudes before the step.
struct SlotTotals {
  double before = 0;
  double after = 0;
  double size = 0;
};

// Of all of a rank's shard.
struct WholeTensor {
  PerSlot<int64_t> non_finite_before = {};
  PerSlot<int64_t> non_finite_after = {};
  PerSlot<std::string> digests = {};
  std::vector<BlockSums> worst_blocks;
  PerSlot<std::optional<SlotTotals>> totals = {};
  bool is_trainable = true;
  bool is_listed_twice = false;  // in the optimizer's groups
};

// A tensor of the model that has had a gradient, and has not changed since the launch began.
struct UnmovedTensor {
  enum class Holder : uint8_t { optimizer, master, none };

  int64_t updates = 0;  // of the job, since that gradient
  Holder holder = Holder::none;
};

// A call to clip that cannot have clipped the step's gradient.
struct IdleClipping {
  int64_t tensors = 0;    // that it was given
  int64_t gradients = 0;  // that those had
  bool is_before_backward = false;
};

// Each throws InputError.
WholeTensor whole_tensor_in(const Json& entry);
std::optional<SparseTerms> sparse_terms_in(const Json& entry);
std::map<std::string, UnmovedTensor> unmoved_tensors_in(const Json& entries);
std::optional<IdleClipping> idle_clipping_in(const Json& entry);

}  // namespace optbench::subject
