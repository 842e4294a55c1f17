#pragma once

#include <algorithm>
#include <vector>

#include "kernels/cuda/launch.h"
#include "lib/backend/chunks.h"
#include "lib/backend/cuda_calls.h"
#include "lib/backend/device_arrays.h"

namespace optbench::backend {

// Holds the device tables for casting a list of matrices to FP8, and queues the casts.
class CudaCasts {
 public:
  CudaCasts(Backend& owner, const std::vector<kernels::CastWork>& casts) : arrays_(owner) {
    if (casts.empty()) return;
    const auto any = [&](kernels::CastScaling scaling) {
      return std::ranges::count(casts, scaling, &kernels::CastWork::scaling) > 0;
    };
    const std::vector<kernels::Chunk> patches = patches_of(casts);
    arguments_.casts = arrays_.copy(casts);
    arguments_.cast_count = static_cast<uint32_t>(casts.size());
    arguments_.patches = arrays_.copy(patches);
    arguments_.patch_count = static_cast<uint32_t>(patches.size());
    arguments_.any_tensorwise = any(kernels::CastScaling::tensorwise);
    arguments_.any_delayed = any(kernels::CastScaling::delayed);
    arguments_.amax_bits = arrays_.allocate<uint32_t>(casts.size());
  }

  bool empty() const { return arguments_.cast_count == 0; }
  // There must be at least one cast.
  void queue(const kernels::StepOutcome* outcome, const kernels::TensorInput* inputs,
             cudaStream_t stream) const {
    kernels::cuda::CastArguments arguments = arguments_;
    arguments.outcome = outcome;
    arguments.inputs = inputs;
    check_cuda(kernels::cuda::launch_casts(arguments, stream), "launch the FP8 casts");
  }

 private:
  DeviceArrays arrays_;
  kernels::cuda::CastArguments arguments_{};
};

}  // namespace optbench::backend
