// Macros and helpers that let one inline function compile for both the host and the GPU.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__CUDACC__)
#define OPTBENCH_INLINE __host__ __device__ __forceinline__
#else
#define OPTBENCH_INLINE inline __attribute__((always_inline))
#endif

// A device array stays in registers only if every loop over it is unrolled.
#if defined(__CUDA_ARCH__)
#define OPTBENCH_UNROLL _Pragma("unroll")
#define OPTBENCH_KEEP_LOOP _Pragma("unroll 1")
#else
#define OPTBENCH_UNROLL
#define OPTBENCH_KEEP_LOOP
#endif

namespace optbench::kernels {

template <class To, class From>
OPTBENCH_INLINE To reinterpret_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

OPTBENCH_INLINE uint32_t bits_of(float value) { return reinterpret_bits<uint32_t>(value); }
OPTBENCH_INLINE float float_of(uint32_t bits) { return reinterpret_bits<float>(bits); }

template <class T>
OPTBENCH_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
OPTBENCH_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

}  // namespace optbench::kernels
