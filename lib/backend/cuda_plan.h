// The GPU's StepPlan, which queues a step's kernels on a stream.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <vector>

#include "lib/backend/backend.h"

namespace optbench::backend {

// `owner` must allocate and copy on the same `device` and `stream`.
std::unique_ptr<StepPlan> make_cuda_plan(Backend& owner, int device, cudaStream_t stream,
                                         const std::vector<kernels::TensorWork>& tensors,
                                         const std::vector<kernels::CastWork>& casts);

}  // namespace optbench::backend
