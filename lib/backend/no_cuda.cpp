#include "lib/backend/cuda_backend.h"
#include "lib/core/errors.h"

namespace optbench::backend {

CudaStatus cuda_status() { return {"", "this is a CPU-only build, made without the CUDA toolkit"}; }

int cuda_device_count() { return 0; }

void choose_cuda_device(int /*device*/) { make_cuda_backend(); }

int current_cuda_device() { return 0; }

Memory pin_host_memory(size_t bytes, int /*device*/) { return allocate_host(bytes); }

std::shared_ptr<Backend> make_cuda_backend(const CudaOptions& /*options*/) {
  throw ResourceError("cannot use CUDA: " + cuda_status().problem);
}

}  // namespace optbench::backend
