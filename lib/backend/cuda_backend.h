// Implemented by cuda_backend.cpp, or by no_cuda.cpp in a build without the toolkit.
#pragma once

#include <memory>
#include <string>

#include "lib/backend/backend.h"

namespace optbench::backend {

struct CudaStatus {
  std::string build;    // the toolkit and architectures; empty in a CPU-only build
  std::string problem;  // why the back end cannot be used; empty if it can
};

CudaStatus cuda_status();

struct CudaOptions {
  int device = -1;         // -1: the calling thread's current device
  void* stream = nullptr;  // a cudaStream_t on that device; steps and copies are queued on it
  // A thread that copies is left on the device. Otherwise it goes back to its own, which for one
  // that never chose makes a context on GPU 0.
  bool claims_threads = false;
};

// The visible ones; 0 with no driver.
int cuda_device_count();
// Makes it the calling thread's current device.
void choose_cuda_device(int device);

// Throws ResourceError, with the problem, where there is one.
std::shared_ptr<Backend> make_cuda_backend(const CudaOptions& options = {});

}  // namespace optbench::backend
