// The shape of a launch, and sums and maxima within a warp.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/host_device.h"

namespace optbench::kernels::cuda {

inline constexpr int kWarp = 32;
inline constexpr uint32_t kWholeWarp = 0xFFFFFFFF;

// Launches without the <<< >>> syntax, so that the tests can compile the kernels for the host.
template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), uint32_t blocks, uint32_t threads,
                   cudaStream_t stream, const Arguments&... arguments) {
  if (blocks == 0) return cudaSuccess;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// The maximum in each aligned group of `lanes` threads (a power of two). The whole warp must call.
__device__ __forceinline__ uint32_t max_over_lanes(uint32_t value, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = greater(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

template <class Number>
__device__ __forceinline__ Number sum_over_warp(Number value) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  return value;
}

}  // namespace optbench::kernels::cuda
