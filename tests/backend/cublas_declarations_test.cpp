// The back end declares what it needs of cuBLAS itself. Where the toolkit has the header, this file
// compiles only if the two agree.
#if __has_include(<cublas_v2.h>)
#include <cublas_v2.h>

#include "lib/backend/cuda_blas.h"

namespace optbench::backend::cublas {

static_assert(kOpN == CUBLAS_OP_N && kOpT == CUBLAS_OP_T && CUBLAS_STATUS_SUCCESS == 0);
static_assert(kBf16 == CUDA_R_16BF && kCompute32F == CUBLAS_COMPUTE_32F);
static_assert(kDefaultAlgorithm == CUBLAS_GEMM_DEFAULT);
static_assert(kNoReducedPrecisionReduction == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);

}  // namespace optbench::backend::cublas
#endif
