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
      return std::any_of(casts.begin(), casts.end(),
                         [&](const auto& work) { return work.scaling == scaling; });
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

  void queue(const kernels::StepOutcome* outcome, const kernels::TensorInput* inputs,
             cudaStream_t stream) const {
    if (arguments_.cast_count == 0) return;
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
