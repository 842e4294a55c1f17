// What a trace file says of its whole tensors and of the job around the step, beyond the sample.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/core/io/json.h"
#include "lib/core/precision.h"
#include "lib/core/shape.h"
#include "lib/step/arithmetic.h"

namespace optbench::subject {

inline constexpr int64_t kSummedBlock = 256;

// Weighted sums over one block of a slot; each position has its own weight, from 0.5 to 1.
struct BlockSums {
  Slot slot = Slot::param;
  int64_t block = 0;  // the block's index within the shard
  double expected = 0;
  double actual = 0;
  // Sums of magnitudes: `held` of the values before the step, `change` of the terms added to them.
  double held = 0;
  double change = 0;
  // Where the step's size depends on other ranks' shards, the recorder cannot know `expected`. That
  // is then the sum before the step, and this and `change` are of the direction, which has no size.
  std::optional<double> direction = std::nullopt;
};

// Sums over a shard. Each is named as its mean is in reference::TensorMeans.
struct ShardSums {
  double weights = 0;
  double directions = 0;
  double products = 0;
  double magnitudes = 0;
  double clip = 1;
};

// A slot's sums over all its blocks. `size` is the sum of its magnitudes before the step.
struct SlotTotals {
  double before = 0;
  double after = 0;
  double size = 0;
};

// What the recorder measured on all elements of a rank's shard, and not only on the sample.
struct WholeTensor {
  PerSlot<int64_t> non_finite_before = {};
  PerSlot<int64_t> non_finite_after = {};
  PerSlot<std::string> digests = {};
  std::vector<BlockSums> worst_blocks;
  PerSlot<std::optional<SlotTotals>> totals = {};
  std::optional<ShardSums> sums;
  // Under an unknown rule, by their keys: a digest of each entry of the optimizer's state, and how
  // many NaNs each has at the end.
  std::map<std::string, std::string> state_before;
  std::map<std::string, std::string> state_after;
  std::map<std::string, int64_t> state_nans;
  bool is_trainable = true;
  bool is_stepped_elsewhere = false;  // by another optimizer, or by this one outside its steps
  bool is_listed_twice = false;       // the optimizer's groups list the tensor more than once
};

// A tensor of the model that has had a gradient, and has not changed since the launch began.
struct UnmovedTensor {
  enum class Holder : uint8_t { optimizer, master, none };

  int64_t updates = 0;  // the job's updates since that gradient
  Holder holder = Holder::none;
};

// A clipping call that cannot have clipped the step's gradient to its limit.
struct IdleClipping {
  int64_t tensors = 0;    // how many tensors the call was given
  int64_t gradients = 0;  // how many of those had a gradient
  bool is_before_backward = false;
  bool is_after_copy = false;  // it clipped the model's gradients, which the masters had taken
  bool is_scaled = false;      // the gradient still had its loss scale
};

// A value of a trainer's configuration, and the values that the step has in its place.
struct AskedSetting {
  std::string name;
  double value = 0;
  std::vector<double> found;
};

// As number_at, for a whole number from 0 to `most`.
int64_t count_at(const Json& entry, const std::string& key, std::optional<double> fallback = 0,
                 int64_t most = kMaxElements);

// These parse a file's metadata, and throw InputError if it is malformed.
WholeTensor whole_tensor_in(const Json& entry);
std::optional<SparseTerms> sparse_terms_in(const Json& entry);
std::map<std::string, UnmovedTensor> unmoved_tensors_in(const Json& entries);
std::optional<IdleClipping> idle_clipping_in(const Json& entry);
AskedSetting asked_setting_in(const Json& entry);

}  // namespace optbench::subject
