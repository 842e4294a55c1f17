#pragma once

#include <mutex>
#include <vector>

#include "kernels/cpu/kernel_set.h"
#include "kernels/matrix_cast.h"
#include "lib/core/host/thread_pool.h"

namespace optbench::backend {

// A CPU back end's work on whole matrices, on all of a pool's threads.
class CpuMatrices {
 public:
  CpuMatrices(const kernels::cpu::KernelSet& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool) {}

  void prepare(kernels::Gemm gemm, int64_t elements);
  void multiply(const kernels::MatrixProduct& work);
  void cast(const kernels::MatrixCast& work, kernels::MatrixPass pass);

 private:
  void multiply_in_order(const kernels::MatrixProduct& work);
  void multiply_by_openblas(const kernels::MatrixProduct& work);
  void widen(const uint16_t* codes, int64_t count, float* values);

  const kernels::cpu::KernelSet& kernels_;
  ThreadPool& pool_;
  std::mutex scratch_mutex_;
  std::vector<kernels::cpu::ProductScratch> tiles_;  // one for each thread
  std::vector<float> widened_;                       // OpenBLAS's operands and sums
};

}  // namespace optbench::backend
