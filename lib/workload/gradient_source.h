// A step's gradient is summed in a fixed pairwise tree, so that it has the same bits under every
// layout. A *leaf* of the tree is one *part* of one microbatch's gradient, and a part is a share
// that a tensor-parallel rank may compute alone. A leaf's number is part * microbatches +
// microbatch.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "lib/core/tensor_shard.h"

namespace optbench::workload {

// Fills in all of a tensor's current weights.
using WeightReader = std::function<void(size_t tensor, std::span<float> weights)>;

// How many parts a gradient has when sequence parallelism spreads it over the tp ranks.
inline constexpr int kSequenceParts = 8;

struct Batching {
  int microbatches = 1;
  // The leaves are sums over uneven numbers of tokens, and the root is divided by all the tokens.
  bool per_token = false;
};

struct Leaf {
  std::optional<int> part = std::nullopt;  // none: the sum of all parts
  int microbatch = 0;
};

// Where the fixed pairwise tree divides leaves [first, end).
inline int middle_of(int first, int end) { return first + (end - first + 1) / 2; }

// Supplies a run's gradients. `iteration` counts from 1.
class GradientSource {
 public:
  explicit GradientSource(const Batching& batching) : batching_(batching) {}
  virtual ~GradientSource() = default;

  const Batching& batching() const { return batching_; }
  // Whether the gradients depend on the current weights.
  virtual bool is_trained() const { return false; }
  virtual int parts(size_t tensor) const = 0;
  // The number of tokens in a microbatch. Only a per-token loss uses it.
  virtual int64_t tokens(int64_t iteration, int microbatch) const = 0;

  // Called for every tensor before prepare().
  virtual bool has_gradient(int64_t /*iteration*/, size_t /*tensor*/) { return true; }
  // Called once before each iteration's fills. Gives the loss, or a rank's share of it, if the
  // workload has one.
  virtual std::optional<double> prepare(int64_t /*iteration*/, const WeightReader& /*read*/) {
    return std::nullopt;
  }
  // Writes a leaf's values for some elements. It may be called again for them, and from any thread.
  virtual void fill_leaf(int64_t iteration, size_t tensor, const Leaf& leaf,
                         const ElementMap& elements, std::span<float> values) const = 0;

  // What the sum of the leaves is divided by.
  int64_t divisor(int64_t iteration) const {
    int64_t count = 0;
    for (int microbatch = 0; microbatch < batching_.microbatches; ++microbatch)
      count += batching_.per_token ? tokens(iteration, microbatch) : 1;
    return std::max<int64_t>(count, 1);
  }

 private:
  Batching batching_;
};

}  // namespace optbench::workload
