// How a DistributedOptimizer shards its state and reduces its gradients.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace optbench::optim {

class GradientFinaliser;

enum class ReduceOrder : uint8_t {
  ordered,  // a fixed pairwise tree over the ranks, so the bits do not depend on the communicator
  native,   // the communicator's own reduction
};

struct DistributedOptions {
  // Each data-parallel rank holds and updates only its slice of every bucket.
  bool sharded = false;
  ReduceOrder reduce = ReduceOrder::ordered;
  // A bucket is closed once it has this many elements. 0: max(40,000,000, 1,000,000 x dp).
  int64_t bucket_size = 0;
  // The microbatches of all dp x cp ranks together, which divide the summed gradients. 0: dp x cp.
  int microbatches = 0;
  // Divide the gradients by the ranks' total of set_token_count instead of by `microbatches`.
  bool per_token_loss = false;
  // Start as if enable_pre_hook had been called: pre_forward gathers the parameters, not step.
  bool overlap_param_gather = false;
  // The most bytes that an ordered or packed sum moves at a time, which bounds its scratch memory.
  size_t transfer_bytes = size_t{32} << 20;
  // Replaces GradientFinaliser::run_all.
  std::function<void(GradientFinaliser&)> finalize_gradients = nullptr;
};

}  // namespace optbench::optim
