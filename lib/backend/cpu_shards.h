// What a distributed step does between its collectives, on the CPU.
#pragma once

#include "kernels/accumulation.h"
#include "kernels/cpu/kernel_set.h"
#include "kernels/shard_cast.h"
#include "lib/core/host/thread_pool.h"

namespace optbench::backend {

void accumulate_on_cpu(const kernels::cpu::KernelSet& kernels, ThreadPool& pool,
                       const kernels::Accumulation& work);
void cast_shard_on_cpu(const kernels::cpu::KernelSet& kernels, const kernels::ShardCast& work,
                       kernels::ShardPass pass);

}  // namespace optbench::backend
