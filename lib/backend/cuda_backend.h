// The CUDA back end: cuda_backend.cpp, or no_cuda.cpp in a build without the toolkit.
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
  // Leave a thread that uploads or downloads with `device` as its current device. Otherwise its own
  // is restored, which for a thread that never chose one creates a context on GPU 0.
  bool claims_threads = false;
};

// The number of visible GPUs; 0 if there is no driver.
int cuda_device_count();
// Makes `device` the calling thread's current device.
void choose_cuda_device(int device);
int current_cuda_device();

// Host memory that GPUs copy to and from at their link's full speed; or ordinary memory, if the
// host will lock no more pages. Naming `device` keeps the thread from making a context on another.
Memory pin_host_memory(size_t bytes, int device);

// Throws ResourceError, with the reason, if CUDA cannot be used.
std::shared_ptr<Backend> make_cuda_backend(const CudaOptions& options = {});

}  // namespace optbench::backend
