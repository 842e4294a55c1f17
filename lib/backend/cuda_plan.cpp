#include "lib/backend/cuda_plan.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/variants.h"
#include "lib/backend/chunks.h"
#include "lib/backend/cuda_calls.h"
#include "lib/backend/cuda_casts.h"
#include "lib/core/shape.h"

namespace optbench::backend {
namespace {

namespace cuda = kernels::cuda;
using kernels::TensorWork;

// Page-locked host memory, from or to which a copy is queued without waiting.
template <class T>
using Pinned = std::unique_ptr<T, cudaError_t (*)(void*)>;

template <class T>
Pinned<T> allocate_pinned(size_t count) {
  void* data = nullptr;
  check_cuda(cudaMallocHost(&data, std::max<size_t>(count, 1) * sizeof(T)), "pin host memory");
  std::uninitialized_value_construct_n(static_cast<T*>(data), count);
  return {static_cast<T*>(data), &cudaFreeHost};
}

// Chunks are sorted into two runs for each variant: tensors that take one pass, then two passes.
// A last run has the staged tensors, which only the norm reads.
constexpr size_t kRunCount = size_t{2} * cuda::kGpuVariantCount + 1;

size_t run_of(const TensorWork& tensor) {
  if (tensor.is_staged) return kRunCount - 1;
  const bool two_passes = tensor.formats.scaling == kernels::Scaling::tensor;
  return 2 * static_cast<size_t>(cuda::gpu_variant_of(tensor.formats)) + (two_passes ? 1 : 0);
}

class CudaPlan final : public StepPlan {
 public:
  CudaPlan(Backend& owner, int device, cudaStream_t stream, const std::vector<TensorWork>& tensors,
           const std::vector<kernels::CastWork>& casts)
      : owner_(owner),
        device_(device),
        stream_(stream),
        host_tensors_(tensors),
        host_inputs_(allocate_pinned<kernels::TensorInput>(tensors.size())),
        host_rules_(allocate_pinned<kernels::Coefficients>(tensors.size())),
        host_outcome_(allocate_pinned<kernels::StepOutcome>(1)),
        finished_(create_event(cudaEventDisableTiming)),
        casts_(owner, casts, tensors),
        arrays_(owner),
        tensors_(arrays_.copy(tensors)),
        inputs_(arrays_.allocate<kernels::TensorInput>(tensors.size())),
        rules_(arrays_.allocate<kernels::Coefficients>(tensors.size())),
        maxima_(arrays_.allocate<kernels::TensorMaxima>(tensors.size())),
        norm_scratch_(arrays_.allocate<cuda::NormScratch>(1)),
        outcome_(arrays_.allocate<kernels::StepOutcome>(1)) {
    std::vector<size_t> tensor_runs(tensors.size());
    std::ranges::transform(tensors, tensor_runs.begin(), run_of);
    std::vector<kernels::Chunk> chunks;
    for (size_t run = 0; run < kRunCount; ++run) {
      const auto in_run = [&](const TensorWork& tensor) {
        return tensor_runs[static_cast<size_t>(&tensor - tensors.data())] == run;
      };
      append_chunks(tensors, cuda::kChunkLength, in_run, chunks);
      run_starts_.at(run + 1) = static_cast<uint32_t>(chunks.size());
    }
    chunks_ = arrays_.copy(chunks);
    first_chunks_ = first_chunks(chunks, tensors.size());
  }

  CudaPlan(const CudaPlan&) = delete;
  CudaPlan& operator=(const CudaPlan&) = delete;
  ~CudaPlan() override { cudaEventSynchronize(finished_.get()); }

  void launch(std::span<const kernels::TensorInput> inputs,
              std::span<const kernels::Coefficients> rules,
              const kernels::NormRequest& norm) override {
    const DeviceScope scope(device_);
    wait();  // the previous step's copies use the pinned buffers
    queue_inputs(inputs);
    queue_copy(rules, host_rules_.get(), rules_);
    queue_norm(norm);
    queue_update(std::ranges::count(rules, true, &kernels::Coefficients::coupled) > 0);
    queue_casts();
    check_cuda(cudaMemcpyAsync(host_outcome_.get(), outcome_, sizeof *outcome_,
                               cudaMemcpyDeviceToHost, stream_),
               "copy the step's outcome");
    check_cuda(cudaEventRecord(finished_.get(), stream_), "record an event");
    in_flight_ = true;
  }

  // The kernels read a gradient's scale from an outcome, which here is the caller's. Each tensor
  // has pinned arguments of its own, since earlier tensors' copies may not have run yet.
  void update_one(size_t tensor, const void* grad, const kernels::Coefficients& rule,
                  float grad_scale) override {
    const DeviceScope scope(device_);
    const ProfilerRange range(owner_, "optbench update");
    if (!lone_outcomes_)
      lone_outcomes_ = allocate_pinned<kernels::StepOutcome>(host_tensors_.size());
    const kernels::TensorInput input{grad};
    const kernels::StepOutcome outcome{.grad_scale = grad_scale};
    queue_copy({&input, 1}, host_inputs_.get() + tensor, inputs_ + tensor);
    queue_copy({&rule, 1}, host_rules_.get() + tensor, rules_);
    queue_copy({&outcome, 1}, lone_outcomes_.get() + tensor, outcome_);

    const TensorWork& work = host_tensors_[tensor];
    const int variant = cuda::gpu_variant_of(work.formats);
    const auto count = static_cast<uint32_t>(ceil_div(work.length, cuda::kChunkLength));
    const cuda::UpdateArguments arguments{
        {tensors_, inputs_, chunks_ + first_chunks_[tensor], count},
        rules_,
        outcome_,
        maxima_,
        nullptr};
    if (work.formats.scaling == kernels::Scaling::tensor) {
      owner_.clear(maxima_ + tensor, sizeof *maxima_);
      check_cuda(cuda::launch_measure(variant, rule.coupled, arguments, stream_),
                 "launch the measuring pass");
    }
    check_cuda(cuda::launch_update(variant, arguments, stream_), "launch the update");
    check_cuda(cudaEventRecord(finished_.get(), stream_), "record an event");
  }

  kernels::StepOutcome wait() override {
    if (in_flight_) check_cuda(cudaEventSynchronize(finished_.get()), "finish a step");
    in_flight_ = false;
    return *host_outcome_;
  }

  kernels::PartialNorm sum_squares(std::span<const kernels::TensorInput> inputs) override {
    const cuda::NormScratch sums = summed(inputs, false);
    return {sums.rounded_sum, cuda::depth_of_sum(runs(0, kRunCount)),
            static_cast<int64_t>(sums.zeros)};
  }

  kernels::ExactSum sum_squares_exactly(std::span<const kernels::TensorInput> inputs) override {
    kernels::ExactSum sum = summed(inputs, true).exact_sum;
    kernels::propagate_carries(sum);
    return sum;
  }

 private:
  cuda::NormScratch summed(std::span<const kernels::TensorInput> inputs, bool exact) {
    const DeviceScope scope(device_);
    wait();
    queue_inputs(inputs);
    check_cuda(cuda::launch_sum(runs(0, kRunCount), exact, norm_scratch_, stream_),
               "launch the norm");
    cuda::NormScratch sums{};
    owner_.download(norm_scratch_, sizeof sums, &sums);
    return sums;
  }

  template <class T>
  void queue_copy(std::span<const T> items, T* pinned, T* device) {
    if (items.empty()) return;
    std::copy(items.begin(), items.end(), pinned);
    check_cuda(cudaMemcpyAsync(device, pinned, items.size_bytes(), cudaMemcpyHostToDevice, stream_),
               "copy a step's arguments");
  }

  // The inputs seldom change, and for a tensor of 1,000 elements their copy over PCIe would take a
  // tenth as long as the update. The pinned ones are always those that the device was last sent.
  void queue_inputs(std::span<const kernels::TensorInput> inputs) {
    const auto same = [](const kernels::TensorInput& a, const kernels::TensorInput& b) {
      return a.grad == b.grad && a.rule == b.rule;
    };
    if (has_inputs_ && std::equal(inputs.begin(), inputs.end(), host_inputs_.get(), same)) return;
    has_inputs_ = false;
    queue_copy(inputs, host_inputs_.get(), inputs_);
    has_inputs_ = true;
  }

  cuda::ChunkList runs(size_t first, size_t end) const {
    return {tensors_, inputs_, chunks_ + run_starts_.at(first),
            run_starts_.at(end) - run_starts_.at(first)};
  }

  cuda::UpdateArguments arguments_for(size_t first_run, size_t end_run) const {
    return {runs(first_run, end_run), rules_, outcome_, maxima_, casts_.maxima_for_update()};
  }

  void queue_norm(const kernels::NormRequest& norm) {
    std::optional<ProfilerRange> range;
    if (norm.measure) range.emplace(owner_, "optbench norm");
    check_cuda(cuda::launch_norm(runs(0, kRunCount), norm, norm_scratch_, outcome_, stream_),
               "launch the norm");
  }

  void queue_update(bool any_coupled) {
    const ProfilerRange range(owner_, "optbench update");
    casts_.clear_maxima();
    bool cleared = false;
    for (int variant = 0; variant < cuda::kGpuVariantCount; ++variant) {
      const size_t run = 2 * static_cast<size_t>(variant);
      const cuda::UpdateArguments two_pass = arguments_for(run + 1, run + 2);
      if (two_pass.work.count > 0) {
        if (!std::exchange(cleared, true))
          owner_.clear(maxima_, host_tensors_.size() * sizeof *maxima_);
        check_cuda(cuda::launch_measure(variant, any_coupled, two_pass, stream_),
                   "launch the measuring pass");
      }
      check_cuda(cuda::launch_update(variant, arguments_for(run, run + 2), stream_),
                 "launch the update");
    }
  }

  void queue_casts() {
    if (casts_.empty()) return;
    const ProfilerRange range(owner_, "optbench cast");
    casts_.queue(outcome_, inputs_, stream_);
  }

  Backend& owner_;
  int device_;
  cudaStream_t stream_;
  std::vector<TensorWork> host_tensors_;
  std::vector<uint32_t> first_chunks_;
  Pinned<kernels::TensorInput> host_inputs_;
  Pinned<kernels::Coefficients> host_rules_;
  Pinned<kernels::StepOutcome> host_outcome_;
  Pinned<kernels::StepOutcome> lone_outcomes_{nullptr, &cudaFreeHost};  // made by update_one
  Event finished_;
  bool in_flight_ = false;
  bool has_inputs_ = false;
  std::array<uint32_t, kRunCount + 1> run_starts_{};
  CudaCasts casts_;
  DeviceArrays arrays_;  // owns what the pointers below point to
  TensorWork* tensors_;
  kernels::TensorInput* inputs_;
  kernels::Coefficients* rules_;
  kernels::TensorMaxima* maxima_;
  cuda::NormScratch* norm_scratch_;
  kernels::StepOutcome* outcome_;
  kernels::Chunk* chunks_ = nullptr;
};

}  // namespace

std::unique_ptr<StepPlan> make_cuda_plan(Backend& owner, int device, cudaStream_t stream,
                                         const std::vector<TensorWork>& tensors,
                                         const std::vector<kernels::CastWork>& casts) {
  const DeviceScope scope(device);
  return std::make_unique<CudaPlan>(owner, device, stream, tensors, casts);
}

}  // namespace optbench::backend
