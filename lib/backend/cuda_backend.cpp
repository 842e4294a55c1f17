#include "lib/backend/cuda_backend.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <mutex>

#include "kernels/cuda/launch.h"
#include "lib/backend/cuda_blas.h"
#include "lib/backend/cuda_calls.h"
#include "lib/backend/cuda_casts.h"
#include "lib/backend/cuda_plan.h"
#include "lib/backend/range_log.h"
#include "lib/core/text.h"

namespace optbench::backend {
namespace {

std::string find_problem(int device) {
  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format("no NVIDIA driver that supports CUDA {} is installed",
                       CUDART_VERSION / 1000);
  }
  if (status == cudaSuccess && device >= count) {
    return fmt::format("there is no device {} among the {} visible", device, count);
  }
  if (status == cudaSuccess && device < 0) status = cudaGetDevice(&device);
  const auto probe = [&] {
    const DeviceScope scope(device);
    status = kernels::cuda::probe_kernels();
  };
  const std::string problem = status == cudaSuccess ? resource_problem(probe) : "";
  cudaGetLastError();
  return status == cudaSuccess ? problem : cudaGetErrorString(status);
}

class EventClock {
 public:
  EventClock(int device, cudaStream_t stream) : device_(device), stream_(stream) {}

  // Ranges end in destructors, which must not throw, so a failure is kept for seconds() to throw.
  void mark(size_t index) noexcept {
    try {
      const DeviceScope scope(device_);
      while (index >= events_.size()) events_.push_back(create_event(cudaEventDefault));
      check_cuda(cudaEventRecord(events_[index].get(), stream_), "record an event");
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
  }

  double seconds(size_t first, size_t last) {
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    float milliseconds = 0;
    check_cuda(cudaEventSynchronize(events_[last].get()), "wait for an event");
    check_cuda(cudaEventElapsedTime(&milliseconds, events_[first].get(), events_[last].get()),
               "read an event");
    return milliseconds / 1e3;
  }

 private:
  int device_;
  cudaStream_t stream_;
  std::vector<Event> events_;
  std::exception_ptr failure_;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const CudaOptions& options)
      : device_(chosen_or_current(options.device)),
        stream_(static_cast<cudaStream_t>(options.stream)),
        claims_threads_(options.claims_threads),
        ranges_(EventClock(device_, stream_)) {}

  Description describe() const override {
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, device_), "describe the device");
    const auto uuid = std::bit_cast<std::array<uint8_t, sizeof properties.uuid>>(properties.uuid);
    return {"cuda", properties.name, fmt::format("sm_{}{}", properties.major, properties.minor),
            fmt::format("{:02x}", fmt::join(uuid, "")),
            static_cast<size_t>(properties.l2CacheSize)};
  }

  std::optional<uint64_t> free_device_bytes() const override {
    const DeviceScope scope(device_);
    size_t free = 0;
    size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "measure free memory");
    return free;
  }

  Memory allocate(size_t bytes) override {
    const DeviceScope scope(device_);
    void* data = nullptr;
    check_cuda(cudaMalloc(&data, std::max<size_t>(bytes, 1)),
               "allocate " + with_byte_unit(static_cast<double>(bytes)));
    return {static_cast<std::byte*>(data), [](void* block) { cudaFree(block); }};
  }

  void upload(const void* host, size_t bytes, void* device) override {
    transfer(host, bytes, device, cudaMemcpyHostToDevice);
  }

  void download(const void* device, size_t bytes, void* host) override {
    transfer(device, bytes, host, cudaMemcpyDeviceToHost);
  }

  void clear(void* device, size_t bytes) override {
    if (bytes == 0) return;
    const DeviceScope scope(device_);
    check_cuda(cudaMemsetAsync(device, 0, bytes, stream_), "clear memory");
  }

  void copy(const void* from, size_t bytes, void* to) override {
    if (bytes == 0) return;
    const DeviceScope scope(device_);
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_), "copy memory");
  }

  void copy_rows(const RowCopy& rows) override {
    // A pitch must be below 2^31, which that of a single long row need not be.
    if (rows.count <= 1 || rows.bytes == 0)
      return copy(rows.from, rows.count * rows.bytes, rows.to);
    const DeviceScope scope(device_);
    check_cuda(cudaMemcpy2DAsync(rows.to, rows.to_pitch, rows.from, rows.from_pitch, rows.bytes,
                                 rows.count, cudaMemcpyDeviceToDevice, stream_),
               "copy rows");
  }

  void accumulate(const kernels::Accumulation& work) override {
    const DeviceScope scope(device_);
    check_cuda(kernels::cuda::launch_accumulation(work, stream_), "launch a sum");
  }

  void cast_shard(const kernels::ShardCast& work, kernels::ShardPass pass) override {
    const DeviceScope scope(device_);
    check_cuda(kernels::cuda::launch_shard_cast(work, pass, stream_), "launch an FP8 cast");
  }

  void cast(const kernels::CastWork& work) override {
    const DeviceScope scope(device_);
    const CudaCasts casts(*this, {work});
    casts.queue(nullptr, nullptr, stream_);
    check_cuda(cudaStreamSynchronize(stream_), "finish a cast");
  }

  void prepare_products(kernels::Gemm gemm, int64_t /*elements*/) override {
    if (gemm == kernels::Gemm::ordered) return;
    const DeviceScope scope(device_);
    blas();
  }

  void multiply(const kernels::MatrixProduct& work) override {
    const DeviceScope scope(device_);
    if (work.gemm == kernels::Gemm::native) return blas().multiply(work);
    check_cuda(kernels::cuda::launch_product(work, stream_), "launch a matrix product");
  }

  void cast_matrix(const kernels::MatrixCast& work, kernels::MatrixPass pass) override {
    const DeviceScope scope(device_);
    check_cuda(kernels::cuda::launch_matrix_cast(work, pass, stream_), "launch a matrix's cast");
  }

  void sum_lines(const kernels::LineSums& work) override {
    const DeviceScope scope(device_);
    clear(work.row_sums, static_cast<size_t>(work.all_rows()) * sizeof(double));
    if (work.column_sums != nullptr)
      clear(work.column_sums, static_cast<size_t>(work.matrices() * work.columns) * sizeof(double));
    check_cuda(kernels::cuda::launch_line_sums(work, stream_), "launch the sums of lines");
  }

  void refuse_graph_capture() const override {
    const DeviceScope scope(device_);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    const cudaError_t status = cudaStreamIsCapturing(stream_, &capture);
    // The default stream returns this error while a stream that it synchronises with is captured.
    if (status == cudaErrorStreamCaptureImplicit) {
      cudaGetLastError();
    } else {
      check_cuda(status, "ask whether the stream is being captured");
      if (capture == cudaStreamCaptureStatusNone) return;
    }
    throw InputError(
        "a step cannot be captured in a CUDA graph: every replay would reuse this step's lr, bias "
        "correction and random key; end the capture before the optimizer's step");
  }

  void begin_range(const char* name) override {
    nvtxRangePushA(name);
    ranges_.begin(name);
  }

  void end_range() override {
    ranges_.end();
    nvtxRangePop();
  }

  void start_timing() override { ranges_.start(); }
  std::vector<TimedRange> stop_timing() override { return ranges_.stop(); }

  std::unique_ptr<StepPlan> plan(std::vector<kernels::TensorWork> tensors,
                                 std::vector<kernels::CastWork> casts) override {
    return make_cuda_plan(*this, device_, stream_, tensors, casts);
  }

 private:
  const CudaBlas& blas() {
    const std::lock_guard lock(blas_mutex_);
    if (blas_ == nullptr) blas_ = std::make_unique<CudaBlas>(stream_);
    return *blas_;
  }

  void transfer(const void* from, size_t bytes, void* to, cudaMemcpyKind direction) const {
    if (bytes == 0) return;
    if (claims_threads_) choose_cuda_device(device_);
    const DeviceScope scope(device_);
    check_cuda(cudaMemcpyAsync(to, from, bytes, direction, stream_), "copy memory");
    check_cuda(cudaStreamSynchronize(stream_), "finish a copy");
  }

  int device_;
  cudaStream_t stream_;
  bool claims_threads_;
  RangeLog<EventClock> ranges_;
  std::mutex blas_mutex_;
  std::unique_ptr<CudaBlas> blas_;
};

}  // namespace

CudaStatus cuda_status() {
  return {fmt::format("CUDA {}.{} for {}", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10,
                      OPTBENCH_CUDA_TARGETS),
          find_problem(-1)};
}

int cuda_device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

void choose_cuda_device(int device) { check_cuda(cudaSetDevice(device), "select the device"); }

int current_cuda_device() { return chosen_or_current(-1); }

Memory pin_host_memory(size_t bytes, int device) {
  const DeviceScope scope(device);
  void* data = nullptr;
  if (cudaMallocHost(&data, bytes) == cudaSuccess)
    return {static_cast<std::byte*>(data), [](void* block) { cudaFreeHost(block); }};
  cudaGetLastError();
  return allocate_host(bytes);
}

std::shared_ptr<Backend> make_cuda_backend(const CudaOptions& options) {
  const std::string problem = find_problem(options.device);
  if (!problem.empty()) throw ResourceError("cannot use CUDA: " + problem);
  return std::make_shared<CudaBackend>(options);
}

}  // namespace optbench::backend
