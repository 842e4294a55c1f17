#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/kernel_set.h"
#include "lib/core/host/thread_pool.h"

namespace optbench::backend {

// Casts a list of matrices from their masters to FP8, on all of a pool's threads.
class CpuCasts {
 public:
  CpuCasts(const kernels::cpu::KernelSet& kernels, ThreadPool& pool,
           std::vector<kernels::CastWork> casts);

  bool empty() const { return casts_.empty(); }
  // Casts the matrices whose tensor has a gradient in `inputs`, or all of them if it is empty.
  void run(std::span<const kernels::TensorInput> inputs);

 private:
  void gather_maxima();

  const kernels::cpu::KernelSet& kernels_;
  ThreadPool& pool_;
  std::vector<kernels::CastWork> casts_;
  std::vector<kernels::Chunk> patches_;
  std::vector<uint32_t> patch_amax_bits_;
  std::vector<uint32_t> amax_bits_;
};

}  // namespace optbench::backend
