// Muon's orthogonalisation with `--gemm ordered`, bit for bit; newton_schulz.cpp has the formula.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "lib/core/newton_schulz_steps.h"

namespace optbench::reference {

struct Matrix {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<float> values;  // row by row

  Matrix transposed() const;
};

// Of matrices whose values are bf16's. Each sum is in fp32, and is not rounded further.
Matrix ordered_product(const Matrix& left, const Matrix& right);

Matrix orthogonalised(const Matrix& direction, std::span<const NewtonSchulzStep> steps, double eps);

}  // namespace optbench::reference
