// What OpenBLAS and cuBLAS share: nothing links to them, and both count in 32 bits.
#pragma once

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <string>

#include "kernels/matrix_product.h"
#include "lib/core/errors.h"

namespace optbench::backend {

// Stays loaded until the process ends. Failures throw ResourceError.
class BlasLibrary {
 public:
  // `package` is what the user must install.
  BlasLibrary(std::string file, const char* package)
      : file_(std::move(file)), handle_(dlopen(file_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ != nullptr) return;
    throw ResourceError(fmt::format(
        "--gemm native needs {}, which cannot be loaded ({}); install {}, or use --gemm ordered",
        file_, dlerror(), package));  // NOLINT(concurrency-mt-unsafe)
  }

  template <class Function>
  void find(const char* name, Function*& function) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, name));
    if (function == nullptr) throw ResourceError(fmt::format("{} lacks {}", file_, name));
  }

 private:
  std::string file_;
  void* handle_;
};

struct BlasSizes {
  explicit BlasSizes(const kernels::MatrixProduct& work)
      : rows(static_cast<int>(work.rows)),
        columns(static_cast<int>(work.columns)),
        depth(static_cast<int>(work.depth)),
        left_stride(work.left_is_transposed ? rows : depth) {
    if (std::max({work.rows, work.columns, work.depth}) > INT_MAX)
      throw ResourceError("--gemm native takes no matrix with a side of 2^31 or more");
  }

  int rows;
  int columns;
  int depth;
  int left_stride;
};

}  // namespace optbench::backend
