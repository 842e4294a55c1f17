// The CPU's StepPlan, which runs a step's kernels on a thread pool.
#pragma once

#include <memory>
#include <vector>

#include "kernels/cpu/kernel_set.h"
#include "lib/backend/backend.h"
#include "lib/core/host/thread_pool.h"

namespace optbench::backend {

std::unique_ptr<StepPlan> make_cpu_plan(Backend& owner, const kernels::cpu::KernelSet& kernels,
                                        ThreadPool& pool, std::vector<kernels::TensorWork> tensors,
                                        std::vector<kernels::CastWork> casts);

}  // namespace optbench::backend
