// cuBLAS, which is loaded when a native product is first asked for.
#pragma once

#include <cuda_runtime.h>

#include <memory>

#include "kernels/matrix_product.h"
#include "lib/backend/blas_library.h"
#include "lib/backend/cuda_calls.h"

namespace optbench::backend {

// The declarations are cublas_api.h's, which a toolkit need not have. The tests compare them.
namespace cublas {

inline constexpr int kOpN = 0;
inline constexpr int kOpT = 1;
inline constexpr int kBf16 = 14;
inline constexpr int kCompute32F = 68;
inline constexpr int kDefaultAlgorithm = -1;
inline constexpr int kNoReducedPrecisionReduction = 16;

}  // namespace cublas

// Must be made and used with its device current.
class CudaBlas {
 public:
  explicit CudaBlas(cudaStream_t stream) : stream_(stream) {
    const BlasLibrary library(fmt::format("libcublas.so.{}", CUDART_VERSION / 1000),
                              "cuBLAS on the library path");
    int (*create)(void**) = nullptr;
    int (*destroy)(void*) = nullptr;
    int (*set_stream)(void*, cudaStream_t) = nullptr;
    int (*set_math_mode)(void*, int) = nullptr;
    library.find("cublasCreate_v2", create);
    library.find("cublasDestroy_v2", destroy);
    library.find("cublasSetStream_v2", set_stream);
    library.find("cublasSetMathMode", set_math_mode);
    library.find("cublasGetStatusString", status_string_);
    library.find("cublasGemmEx", gemm_);
    void* handle = nullptr;
    check(create(&handle), "start");
    handle_ = {handle, destroy};
    check(set_stream(handle, stream), "take the stream");
    // Otherwise it may split a sum, and add the parts in bf16.
    check(set_math_mode(handle, cublas::kNoReducedPrecisionReduction), "set its math mode");
  }

  // cuBLAS is column-major, so it is asked for the transpose, right' left'. It adds in place.
  void multiply(const kernels::MatrixProduct& work) const {
    if (work.rows * work.columns == 0) return;
    const BlasSizes sizes(work);
    const float addend_factor = work.addend != nullptr ? work.addend_factor : 0;
    if (work.addend != nullptr) {
      const size_t bytes = static_cast<size_t>(work.rows * work.columns) * sizeof *work.result;
      check_cuda(
          cudaMemcpyAsync(work.result, work.addend, bytes, cudaMemcpyDeviceToDevice, stream_),
          "copy memory");
    }
    check(gemm_(handle_.get(), cublas::kOpN, work.left_is_transposed ? cublas::kOpT : cublas::kOpN,
                sizes.columns, sizes.rows, sizes.depth, &work.product_factor, work.right,
                cublas::kBf16, sizes.columns, work.left, cublas::kBf16, sizes.left_stride,
                &addend_factor, work.result, cublas::kBf16, sizes.columns, cublas::kCompute32F,
                cublas::kDefaultAlgorithm),
          "multiply matrices");
  }

 private:
  void check(int status, const char* action) const {
    if (status != 0)
      throw ResourceError(fmt::format("cuBLAS failed to {}: {}", action, status_string_(status)));
  }

  cudaStream_t stream_;
  std::shared_ptr<void> handle_;
  const char* (*status_string_)(int status) = nullptr;
  int (*gemm_)(void* handle, int trans_a, int trans_b, int m, int n, int k, const void* alpha,
               const void* a, int a_type, int lda, const void* b, int b_type, int ldb,
               const void* beta, void* c, int c_type, int ldc, int compute_type,
               int algorithm) = nullptr;
};

}  // namespace optbench::backend
