// Device memory and one stream. Fresh memory holds NaNs, and under AddressSanitizer the host cannot
// touch it outside a kernel or a copy.
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>

#include <deque>
#include <map>
#include <mutex>
#include <new>
#include <utility>

#include "tests/backend/stand_in/fibers.h"

// The clock advances a millisecond for each piece of work, so that times can be checked exactly.
struct CUevent_st {  // NOLINT(readability-identifier-naming)
  bool keeps_time;
  int64_t queued_before = -1;
};

namespace optbench::stand_in {
namespace {

constexpr size_t kDeviceBytes = size_t{1} << 30;
constexpr std::align_val_t kAlignment{256};

thread_local int current_device = 0;

using Allocations = std::map<const std::byte*, size_t>;

bool holds(const Allocations& allocations, const void* data, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(data);
  auto after = allocations.upper_bound(first);
  if (after == allocations.begin()) return false;
  --after;
  return first + bytes <= after->first + after->second;
}

class Device {
 public:
  static Device& instance() {
    static Device device;
    return device;
  }

  void* allocate(size_t bytes) {
    const std::lock_guard lock(mutex_);
    void* data = std::memset(::operator new(bytes, kAlignment), 0xFF, bytes);
    ASAN_POISON_MEMORY_REGION(data, bytes);
    allocations_[static_cast<const std::byte*>(data)] = bytes;
    return data;
  }

  void release(void* data) {
    drain();
    const std::lock_guard lock(mutex_);
    allocations_.erase(static_cast<const std::byte*>(data));
    ::operator delete(data, kAlignment);
  }

  bool owns(const void* data, size_t bytes) {
    const std::lock_guard lock(mutex_);
    return holds(allocations_, data, bytes);
  }

  cudaError_t queue(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    ++queued_;
    return cudaSuccess;
  }

  int64_t queued() const { return queued_; }

  cudaError_t drain() {
    const std::lock_guard lock(mutex_);
    log_call("wait");
    for (const auto& [data, bytes] : allocations_) ASAN_UNPOISON_MEMORY_REGION(data, bytes);
    for (; !queue_.empty(); queue_.pop_front()) queue_.front()();
    for (const auto& [data, bytes] : allocations_) ASAN_POISON_MEMORY_REGION(data, bytes);
    return cudaSuccess;
  }

 private:
  std::mutex mutex_;
  Allocations allocations_;
  std::deque<std::function<void()>> queue_;
  std::atomic<int64_t> queued_ = 0;
};

// Knows which host memory is pinned, and counts the copies.
class Link {
 public:
  static Link& instance() {
    static Link link;
    return link;
  }

  void* pin(size_t bytes) {
    const std::lock_guard lock(mutex_);
    void* data = std::memset(::operator new(bytes), 0xFF, bytes);
    pinned_[static_cast<const std::byte*>(data)] = bytes;
    return data;
  }

  void release(void* data) {
    const std::lock_guard lock(mutex_);
    pinned_.erase(static_cast<const std::byte*>(data));
    ::operator delete(data);
  }

  void count(const void* host, size_t bytes, bool is_upload) {
    const std::lock_guard lock(mutex_);
    ++(holds(pinned_, host, bytes) ? counts_.pinned : counts_.pageable);
    (is_upload ? counts_.uploaded_bytes : counts_.downloaded_bytes) += bytes;
  }

  CopyCounts take_counts() {
    const std::lock_guard lock(mutex_);
    return std::exchange(counts_, {});
  }

 private:
  std::mutex mutex_;
  Allocations pinned_;
  CopyCounts counts_;
};

}  // namespace

CopyCounts take_copy_counts() { return Link::instance().take_counts(); }

std::vector<std::string>& call_log() {
  static std::vector<std::string> log;
  return log;
}

void log_call(const char* name) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  call_log().emplace_back(name);
}

int& device_count() {
  static int count = 1;
  return count;
}

cudaStream_t& captured_stream() {
  static cudaStream_t stream = nullptr;
  return stream;
}

bool is_device_memory(const void* data, size_t bytes) {
  return Device::instance().owns(data, bytes);
}

void queue_work(std::function<void()> work) { Device::instance().queue(std::move(work)); }

std::shared_ptr<std::atomic<int>> unfinished_on_stream() {
  thread_local const auto count = std::make_shared<std::atomic<int>>();
  return count;
}

cudaError_t queue_kernel(const cudaLaunchConfig_t& config, std::function<void()> thread) {
  if (config.gridDim.x == 0 || config.blockDim.x == 0 || config.blockDim.x > 1024)
    return cudaErrorInvalidValue;
  log_call("launch");
  return Device::instance().queue([config, thread = std::move(thread)] {
    run_grid(config.gridDim.x, config.blockDim.x, thread);
  });
}

}  // namespace optbench::stand_in

using optbench::stand_in::current_device;
using optbench::stand_in::Device;
using optbench::stand_in::device_count;
using optbench::stand_in::kDeviceBytes;
using optbench::stand_in::Link;

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return cudaErrorInvalidValue;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {"host stand-in, not a GPU", 0, 0, {{static_cast<char>(device)}}};
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kDeviceBytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  if (bytes > kDeviceBytes) return cudaErrorMemoryAllocation;
  *data = Device::instance().allocate(bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  Device::instance().release(data);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** data, size_t bytes) {
  *data = Link::instance().pin(bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) {
  Link::instance().release(data);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t /*stream*/) {
  if (!Device::instance().owns(data, bytes)) return cudaErrorInvalidValue;
  return Device::instance().queue([=] { std::memset(data, value, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t /*stream*/) {
  if (Device::instance().owns(to, bytes) != (kind != cudaMemcpyDeviceToHost) ||
      Device::instance().owns(from, bytes) != (kind != cudaMemcpyHostToDevice))
    return cudaErrorInvalidValue;
  if (kind == cudaMemcpyHostToDevice) Link::instance().count(from, bytes, true);
  if (kind == cudaMemcpyDeviceToHost) Link::instance().count(to, bytes, false);
  return Device::instance().queue([=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t bytes, size_t rows, cudaMemcpyKind kind, cudaStream_t stream) {
  cudaError_t status = bytes > to_pitch || bytes > from_pitch ? cudaErrorInvalidValue : cudaSuccess;
  for (size_t row = 0; row < rows && status == cudaSuccess; ++row)
    status =
        cudaMemcpyAsync(static_cast<char*>(to) + row * to_pitch,
                        static_cast<const char*>(from) + row * from_pitch, bytes, kind, stream);
  return status;
}

cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) { return Device::instance().drain(); }

cudaError_t cudaStreamQuery(cudaStream_t /*stream*/) {
  return *optbench::stand_in::unfinished_on_stream() > 0 ? cudaErrorNotReady
                                                         : Device::instance().drain();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const CUstream_st* captured = optbench::stand_in::captured_stream();
  if (captured != nullptr && stream == nullptr) return cudaErrorStreamCaptureImplicit;
  *status = captured != nullptr && stream == captured ? cudaStreamCaptureStatusActive
                                                      : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{flags != cudaEventDisableTiming};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t /*stream*/) {
  event->queued_before = Device::instance().queued();
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->keeps_time || !end->keeps_time || start->queued_before < 0 || end->queued_before < 0)
    return cudaErrorInvalidValue;
  *milliseconds = static_cast<float>(end->queued_before - start->queued_before);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t /*event*/) { return Device::instance().drain(); }
