// The work of kernels/line_sums.h on a stretch of one row, compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace optbench::kernels::cpu {

struct LineKernels {
  // Gives the sum of the squares, and adds each square to its own of `columns` unless that is null.
  double (*add_squares)(const float* values, int64_t count, double* columns);
  // quotients[i] = quotient_of(values[i], scale, row_root, column_roots[i], least)
  void (*divide)(const float* values, int64_t count, float scale, float row_root,
                 const float* column_roots, float least, float* quotients);
};

// `index` is a target's place in Highway's dispatch tables.
LineKernels line_kernels_at(size_t index);

}  // namespace optbench::kernels::cpu
