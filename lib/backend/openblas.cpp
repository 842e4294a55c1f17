#include "lib/backend/openblas.h"

#include "lib/backend/blas_library.h"

namespace optbench::backend {
namespace {

// From the CBLAS standard, whose header need not be installed.
constexpr int kCblasRowMajor = 101;
constexpr int kCblasNoTrans = 111;
constexpr int kCblasTrans = 112;
constexpr int kCblasLower = 122;

struct OpenBlas {
  OpenBlas() {
    const BlasLibrary library("libopenblas.so.0", "OpenBLAS (Debian's libopenblas0)");
    library.find("openblas_set_num_threads", set_num_threads);
    library.find("cblas_sgemm", sgemm);
    library.find("cblas_ssyrk", ssyrk);
  }

  void (*set_num_threads)(int threads) = nullptr;
  void (*sgemm)(int order, int trans_a, int trans_b, int m, int n, int k, float alpha,
                const float* a, int lda, const float* b, int ldb, float beta, float* c,
                int ldc) = nullptr;
  void (*ssyrk)(int order, int triangle, int trans, int n, int k, float alpha, const float* a,
                int lda, float beta, float* c, int ldc) = nullptr;
};

const OpenBlas& openblas() {
  static const OpenBlas functions;
  return functions;
}

}  // namespace

void load_openblas() { openblas(); }

void openblas_product(const kernels::MatrixProduct& work, int threads, const float* left,
                      const float* right, float* sums) {
  const BlasSizes sizes(work);
  openblas().set_num_threads(threads);
  openblas().sgemm(kCblasRowMajor, work.left_is_transposed ? kCblasTrans : kCblasNoTrans,
                   kCblasNoTrans, sizes.rows, sizes.columns, sizes.depth, 1, left,
                   sizes.left_stride, right, sizes.columns, 0, sums, sizes.columns);
}

void openblas_lower_gram(const kernels::MatrixProduct& work, int threads, const float* operand,
                         float* sums) {
  const BlasSizes sizes(work);
  openblas().set_num_threads(threads);
  openblas().ssyrk(kCblasRowMajor, kCblasLower, kCblasTrans, sizes.rows, sizes.depth, 1, operand,
                   sizes.rows, 0, sums, sizes.rows);
}

}  // namespace optbench::backend
