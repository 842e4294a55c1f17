// Checked calls into the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

#include "lib/core/errors.h"

namespace optbench::backend {

inline void check_cuda(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears the error, so that a later, unrelated check does not see it
  throw ResourceError("CUDA failed to " + std::string(action) + ": " + cudaGetErrorString(status));
}

// `device`, or if that is negative the calling thread's current device.
inline int chosen_or_current(int device) {
  if (device < 0) check_cuda(cudaGetDevice(&device), "get the current device");
  return device;
}

using Event = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, cudaError_t (*)(cudaEvent_t)>;

inline Event create_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, flags), "create an event");
  return {event, &cudaEventDestroy};
}

// Makes `device` the thread's current device, and restores the caller's at the end of the scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device) {
    check_cuda(cudaGetDevice(&previous_), "get the current device");
    if (previous_ != device_) check_cuda(cudaSetDevice(device_), "select the device");
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (previous_ != device_ && cudaSetDevice(previous_) != cudaSuccess) cudaGetLastError();
  }

 private:
  int device_;
  int previous_ = 0;
};

}  // namespace optbench::backend
