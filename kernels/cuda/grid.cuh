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

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarp); }

// The warp's position in a launch whose blocks have `threads` threads.
__device__ __forceinline__ uint32_t warp_index(int threads) {
  return blockIdx.x * (threads / kWarp) + threadIdx.x / kWarp;
}

// Atomics on one address run one at a time, so this leaves out those that would change nothing. A
// maximum only rises, so a stale read costs no more than a needless atomic.
__device__ __forceinline__ void raise_maximum(uint32_t* maximum, uint32_t value) {
  if (value > *maximum) atomicMax(maximum, value);
}

// The whole warp must call each of the functions below.

// Each lane passes one value for each of kRows rows. Lane l gets the maximum of row l % kRows over
// its aligned group of `lanes` lanes, which is a power of two from 8 on. So each lane has one scale
// to derive from a maximum, and not one for each row. Each shuffle of the first loop serves two
// rows.
template <int kRows>
__device__ __forceinline__ uint32_t max_of_own_row(uint32_t (&values)[kRows], int lanes) {
  static_assert(kRows <= 8);
  OPTBENCH_UNROLL
  for (int half = kRows / 2; half > 0; half /= 2) {
    const bool keeps_upper = (lane_index() & half) != 0;
    OPTBENCH_UNROLL
    for (int row = 0; row < kRows / 2; ++row) {
      if (row >= half) continue;
      const uint32_t kept = keeps_upper ? values[row + half] : values[row];
      const uint32_t given = keeps_upper ? values[row] : values[row + half];
      values[row] = greater(kept, __shfl_xor_sync(kWholeWarp, given, half));
    }
  }
  uint32_t value = values[0];
  OPTBENCH_UNROLL
  for (int distance = kRows; distance < kWarp; distance *= 2) {
    // A shuffle over a distance of 0 changes nothing, and costs less than a branch around it.
    value = greater(value, __shfl_xor_sync(kWholeWarp, value, distance & (lanes - 1)));
  }
  return value;
}

// The value of the nearest lane to which max_of_own_row gave the maximum of `row`.
template <int kRows>
__device__ __forceinline__ float from_owner_of_row(float value, int row) {
  return __shfl_xor_sync(kWholeWarp, value, lane_index() % kRows ^ row);
}

template <class Number>
__device__ __forceinline__ Number sum_over_warp(Number value) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  return value;
}

}  // namespace optbench::kernels::cuda
