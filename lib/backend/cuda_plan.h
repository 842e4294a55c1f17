#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <vector>

#include "lib/backend/backend.h"

namespace optbench::backend {

// `owner` allocates and copies on `device` and `stream`.
std::unique_ptr<StepPlan> make_cuda_plan(Backend& owner, int device, cudaStream_t stream,
                                         const std::vector<kernels::TensorWork>& tensors,
                                         const std::vector<kernels::CastWork>& casts);

}  // namespace optbench::backend
