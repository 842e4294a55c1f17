#include "lib/backend/cuda_plan.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <array>
#include <type_traits>

#include "kernels/cuda/launch.h"
#include "lib/backend/chunks.h"
#include "lib/backend/cuda_calls.h"

namespace optbench::backend {
namespace {

namespace cuda = kernels::cuda;
using kernels::TensorWork;

class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name) { nvtxRangePushA(name); }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { nvtxRangePop(); }
};

// Page-locked, so that a copy from or to it is queued without waiting.
template <class T>
using Pinned = std::unique_ptr<T, cudaError_t (*)(void*)>;

template <class T>
Pinned<T> allocate_pinned(size_t count) {
  void* data = nullptr;
  check_cuda(cudaMallocHost(&data, std::max<size_t>(count, 1) * sizeof(T)), "pin host memory");
  std::uninitialized_value_construct_n(static_cast<T*>(data), count);
  return {static_cast<T*>(data), &cudaFreeHost};
}

using Event = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, cudaError_t (*)(cudaEvent_t)>;

Event create_event() {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return {event, &cudaEventDestroy};
}

// The chunks are sorted into one run for each hot variant, then two runs for the general kernel.
constexpr size_t kGeneralRun = kernels::kGeneral;
constexpr size_t kTwoPassRun = kGeneralRun + 1;
constexpr size_t kRunCount = kTwoPassRun + 1;

size_t run_of(const TensorWork& tensor) {
  if (tensor.formats.scaling == kernels::Scaling::tensor) return kTwoPassRun;
  return static_cast<size_t>(kernels::variant_of(tensor.formats));
}

class CudaPlan final : public StepPlan {
 public:
  CudaPlan(Backend& owner, int device, cudaStream_t stream, const std::vector<TensorWork>& tensors,
           size_t group_count)
      : owner_(owner),
        device_(device),
        stream_(stream),
        tensor_count_(tensors.size()),
        host_groups_(allocate_pinned<kernels::AdamCoefficients>(group_count)),
        host_outcome_(allocate_pinned<kernels::StepOutcome>(1)),
        finished_(create_event()),
        tensors_(on_device(tensors)),
        groups_(allocate<kernels::AdamCoefficients>(group_count)),
        maxima_(allocate<kernels::TensorMaxima>(tensors.size())),
        norm_scratch_(allocate<cuda::NormScratch>(1)),
        outcome_(allocate<kernels::StepOutcome>(1)) {
    std::vector<kernels::Chunk> chunks;
    for (size_t run = 0; run < kRunCount; ++run) {
      const auto in_run = [&](const TensorWork& tensor) { return run_of(tensor) == run; };
      append_chunks(tensors, cuda::kChunkLength, in_run, chunks);
      run_starts_.at(run + 1) = static_cast<uint32_t>(chunks.size());
    }
    chunks_ = on_device(chunks);
  }

  CudaPlan(const CudaPlan&) = delete;
  CudaPlan& operator=(const CudaPlan&) = delete;
  ~CudaPlan() override { cudaEventSynchronize(finished_.get()); }

  void launch(std::span<const kernels::AdamCoefficients> groups,
              const kernels::NormRequest& norm) override {
    const DeviceScope scope(device_);
    const ProfilerRange range("optbench step");
    wait();  // the previous step's copies use the pinned buffers
    std::copy(groups.begin(), groups.end(), host_groups_.get());
    check_cuda(cudaMemcpyAsync(groups_, host_groups_.get(), groups.size_bytes(),
                               cudaMemcpyHostToDevice, stream_),
               "copy the hyperparameters");
    queue_norm(norm);
    queue_update();
    check_cuda(cudaMemcpyAsync(host_outcome_.get(), outcome_, sizeof *outcome_,
                               cudaMemcpyDeviceToHost, stream_),
               "copy the step's outcome");
    check_cuda(cudaEventRecord(finished_.get(), stream_), "record an event");
    in_flight_ = true;
  }

  kernels::StepOutcome wait() override {
    if (in_flight_) check_cuda(cudaEventSynchronize(finished_.get()), "finish a step");
    in_flight_ = false;
    return *host_outcome_;
  }

 private:
  template <class T>
  T* allocate(size_t count) {
    return reinterpret_cast<T*>(memory_.emplace_back(owner_.allocate(count * sizeof(T))).get());
  }

  template <class T>
  T* on_device(const std::vector<T>& items) {
    T* copy = allocate<T>(items.size());
    owner_.upload(items.data(), items.size() * sizeof(T), copy);
    return copy;
  }

  cuda::ChunkList runs(size_t first, size_t end) const {
    return {tensors_, chunks_ + run_starts_.at(first), run_starts_.at(end) - run_starts_.at(first)};
  }

  cuda::UpdateArguments arguments_for(size_t first_run, size_t end_run) const {
    return {runs(first_run, end_run), groups_, outcome_, maxima_};
  }

  void queue_norm(const kernels::NormRequest& norm) {
    const ProfilerRange range("optbench norm");
    check_cuda(cuda::launch_norm(runs(0, kRunCount), norm, norm_scratch_, outcome_, stream_),
               "launch the norm");
  }

  void queue_update() {
    const ProfilerRange range("optbench update");
    const cuda::UpdateArguments two_pass = arguments_for(kTwoPassRun, kRunCount);
    if (two_pass.work.count > 0) {
      check_cuda(cudaMemsetAsync(maxima_, 0, tensor_count_ * sizeof *maxima_, stream_),
                 "clear memory");
      check_cuda(cuda::launch_measure(two_pass, stream_), "launch the measuring pass");
    }
    for (size_t run = 0; run <= kGeneralRun; ++run) {
      const size_t end = run == kGeneralRun ? kRunCount : run + 1;
      check_cuda(cuda::launch_update(static_cast<int>(run), arguments_for(run, end), stream_),
                 "launch the update");
    }
  }

  Backend& owner_;
  int device_;
  cudaStream_t stream_;
  size_t tensor_count_;
  Pinned<kernels::AdamCoefficients> host_groups_;
  Pinned<kernels::StepOutcome> host_outcome_;
  Event finished_;
  bool in_flight_ = false;
  std::array<uint32_t, kRunCount + 1> run_starts_{};
  std::vector<Memory> memory_;  // owns what the pointers below point to
  TensorWork* tensors_;
  kernels::AdamCoefficients* groups_;
  kernels::TensorMaxima* maxima_;
  cuda::NormScratch* norm_scratch_;
  kernels::StepOutcome* outcome_;
  kernels::Chunk* chunks_ = nullptr;
};

}  // namespace

std::unique_ptr<StepPlan> make_cuda_plan(Backend& owner, int device, cudaStream_t stream,
                                         const std::vector<TensorWork>& tensors,
                                         size_t group_count) {
  const DeviceScope scope(device);
  return std::make_unique<CudaPlan>(owner, device, stream, tensors, group_count);
}

}  // namespace optbench::backend
