#pragma once

#include <mutex>
#include <vector>

#include "kernels/cpu/kernel_set.h"
#include "kernels/line_sums.h"
#include "lib/core/host/thread_pool.h"

namespace optbench::backend {

// A CPU back end's sums over rows and columns. Each of a pool's threads takes bands of rows.
class CpuLines {
 public:
  CpuLines(const kernels::cpu::KernelSet& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool), columns_(static_cast<size_t>(pool.threads())) {}

  void sum(const kernels::LineSums& work);

 private:
  // The rows from `first` to `end` must be of one matrix.
  void sum_band(const kernels::LineSums& work, int64_t first, int64_t end, size_t thread);
  double sum_row(const kernels::LineSums& work, int64_t row, double* columns) const;

  const kernels::cpu::KernelSet& kernels_;
  ThreadPool& pool_;
  std::vector<std::vector<double>> columns_;  // for each thread, the column sums of its band
  std::mutex scratch_mutex_;
  std::mutex sums_mutex_;
};

}  // namespace optbench::backend
