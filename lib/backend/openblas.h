// OpenBLAS, which is loaded when a native product is first asked for.
#pragma once

#include "kernels/matrix_product.h"

namespace optbench::backend {

// Throws ResourceError if it is not installed, as the two below do.
void load_openblas();

// Both take only the shapes from `work`, and give the plain sums of fp32 operands.
void openblas_product(const kernels::MatrixProduct& work, int threads, const float* left,
                      const float* right, float* sums);
// Where both operands are one matrix, and the left is transposed. Fills only the lower triangle.
void openblas_lower_gram(const kernels::MatrixProduct& work, int threads, const float* operand,
                         float* sums);

}  // namespace optbench::backend
