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
  // The summed gradients are divided by this: the microbatches of all dp x cp ranks. 0: dp x cp.
  int microbatches = 0;
  // They are divided by the sum of set_token_count instead.
  bool per_token_loss = false;
  // A step leaves the gather of parameters to pre_forward; as if enable_pre_hook had been called.
  bool overlap_param_gather = false;
  // The most that an ordered or packed sum moves at a time. It bounds the scratch memory.
  size_t transfer_bytes = size_t{32} << 20;
  // Replaces GradientFinaliser::run_all.
  std::function<void(GradientFinaliser&)> finalize_gradients = nullptr;
};

}  // namespace optbench::optim
