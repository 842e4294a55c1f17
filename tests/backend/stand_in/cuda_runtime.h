// Just enough of CUDA to compile the kernels and their launches as host C++, for tests. It is not a
// GPU: it shows that the indexing, barriers, shuffles and stream order are right, and nothing about
// nvcc's code or speed.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <vector>

// GCC and Clang announce AddressSanitizer in different ways.
#if defined(__SANITIZE_ADDRESS__)
#define OPTBENCH_UNDER_ASAN
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define OPTBENCH_UNDER_ASAN
#endif
#endif

// The names are CUDA's.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#define CUDART_VERSION 0
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one after another, so each also inherits the last one's leftovers.
#define __shared__ static

struct dim3 {
  dim3(uint32_t length = 1) : x(length) {}  // NOLINT(google-explicit-constructor)
  uint32_t x;
};

struct alignas(8) uint2 {
  uint32_t x, y;
};

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline dim3 threadIdx;
inline dim3 blockIdx;
inline dim3 gridDim;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInsufficientDriver,
  cudaErrorNotReady,
  cudaErrorStreamCaptureImplicit
};
enum cudaStreamCaptureStatus {
  cudaStreamCaptureStatusNone,
  cudaStreamCaptureStatusActive,
  cudaStreamCaptureStatusInvalidated
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
inline constexpr unsigned cudaEventDefault = 0;
inline constexpr unsigned cudaEventDisableTiming = 2;

using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;

struct cudaFuncAttributes {};

struct cudaDeviceProp {
  const char* name;
  int major;
  int minor;
  struct {
    char bytes[16];
  } uuid;
  int l2CacheSize = 1 << 20;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

namespace optbench::stand_in {

// Work waits in a queue until the host synchronises, so a missing wait reads stale data.
cudaError_t queue_kernel(const cudaLaunchConfig_t& config, std::function<void()> thread);
void sync_block();
// Waits for the whole warp, and gives each lane's value.
const std::array<uint64_t, 32>& share_in_warp(uint32_t mask, uint64_t value);

void note_access(const void* address, size_t bytes);
// Runs `work`, and gives the bytes of the 32-byte sectors that its kernels moved by __ldca and
// __stwb. The nth such access of each of a warp's lanes counts as one instruction, and a sector
// counts once for each instruction that touches it.
size_t sector_bytes_of(const std::function<void()>& work);

// "launch", "wait", and each NVTX range's name and "end", in the order of the calls.
std::vector<std::string>& call_log();
void log_call(const char* name);

// Copies between the host and the device.
struct CopyCounts {
  int64_t pinned = 0;
  int64_t pageable = 0;
  size_t uploaded_bytes = 0;
  size_t downloaded_bytes = 0;
};
// Those since the last call.
CopyCounts take_copy_counts();

// The devices share one memory and one queue, but each thread has its own current device.
int& device_count();
// The stream that is being captured into a graph, or null. It synchronises with the default stream.
cudaStream_t& captured_stream();
bool is_device_memory(const void* data, size_t bytes);
void queue_work(std::function<void()> work);
// Collectives that keep this thread's stream busy until other ranks come.
std::shared_ptr<std::atomic<int>> unfinished_on_stream();

}  // namespace optbench::stand_in

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaMemGetInfo(size_t* free, size_t* total);
cudaError_t cudaMalloc(void** data, size_t bytes);
cudaError_t cudaFree(void* data);
cudaError_t cudaMallocHost(void** data, size_t bytes);
cudaError_t cudaFreeHost(void* data);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t bytes, size_t rows, cudaMemcpyKind kind, cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamQuery(cudaStream_t stream);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end);

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, Kernel* /*kernel*/) {
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return optbench::stand_in::queue_kernel(*config, [=] { kernel(arguments...); });
}

inline void __syncthreads() { optbench::stand_in::sync_block(); }
inline void __syncwarp() { optbench::stand_in::share_in_warp(0xFFFFFFFF, 0); }

// Each hexadecimal digit of `selector` picks one of the eight bytes, for one byte of the result.
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= static_cast<uint32_t>(bytes >> (8 * (selector >> (4 * i) & 7)) & 0xFF) << (8 * i);
  return result;
}

inline int __ffs(int value) { return __builtin_ffs(value); }

template <class T>
T __shfl_xor_sync(uint32_t mask, T value, int lane_xor) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = optbench::stand_in::share_in_warp(mask, bits)
             .at((threadIdx.x % 32) ^ static_cast<uint32_t>(lane_xor));
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint32_t __reduce_max_sync(uint32_t mask, uint32_t value) {
  return static_cast<uint32_t>(std::ranges::max(optbench::stand_in::share_in_warp(mask, value)));
}

// The product of two floats is exact in double.
inline float __fmul_rz(float a, float b) {
  const double exact = double{a} * b;
  const auto nearest = static_cast<float>(exact);
  return std::fabs(nearest) > std::fabs(exact) ? std::nextafter(nearest, 0.0F) : nearest;
}

// UndefinedBehaviorSanitizer turns a misaligned access, which would fault on a GPU, into a failure.
template <class T>
T __ldca(const T* address) {
  optbench::stand_in::note_access(address, sizeof *address);
  return *address;
}

template <class T>
void __stwb(T* address, T value) {
  optbench::stand_in::note_access(address, sizeof value);
  *address = value;
}

// Threads switch only at barriers and shuffles, so plain operations are atomic.
template <class T>
void atomicAdd(T* address, T value) {
  *address += value;
}

inline void atomicMax(uint32_t* address, uint32_t value) {
  *address = value > *address ? value : *address;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
