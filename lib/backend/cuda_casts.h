#pragma once

#include <algorithm>
#include <vector>

#include "kernels/cuda/launch.h"
#include "lib/backend/chunks.h"
#include "lib/backend/cuda_calls.h"
#include "lib/backend/device_arrays.h"

namespace optbench::backend {

// Holds the device tables for casting a list of matrices to FP8, and queues the casts.
class CudaCasts {
 public:
  // `tensors` are those of the step that the casts end, and none outside a step.
  CudaCasts(Backend& owner, const std::vector<kernels::CastWork>& casts,
            const std::vector<kernels::TensorWork>& tensors = {})
      : owner_(owner), arrays_(owner) {
    if (casts.empty()) return;
    for (const kernels::CastWork& cast : casts)
      maxima_count_ = std::max(maxima_count_, size_t{cast.tensor} + 1);
    maxima_count_ = std::max(maxima_count_, tensors.size());
    amax_bits_ = arrays_.allocate<uint32_t>(maxima_count_);
    add_launch(kernels::Codec::fp32, casts, tensors);
    add_launch(kernels::Codec::scaled_fp16, casts, tensors);
  }

  bool empty() const { return launches_.empty(); }
  // Where the update leaves each tensor's maximum; null if no cast reads one from it.
  uint32_t* maxima_for_update() const { return needs_update_maxima_ ? amax_bits_ : nullptr; }

  // A step calls this before its update.
  void clear_maxima() const { owner_.clear(amax_bits_, maxima_count_ * sizeof *amax_bits_); }

  void queue(const kernels::StepOutcome* outcome, const kernels::TensorInput* inputs,
             cudaStream_t stream) const {
    for (kernels::cuda::CastArguments arguments : launches_) {
      arguments.outcome = outcome;
      arguments.inputs = inputs;
      check_cuda(kernels::cuda::launch_casts(arguments, stream), "launch the FP8 casts");
    }
  }

 private:
  void add_launch(kernels::Codec master, std::vector<kernels::CastWork> casts,
                  const std::vector<kernels::TensorWork>& tensors) {
    using kernels::CastScaling;
    using kernels::CastWork;
    std::erase_if(casts, [&](const CastWork& cast) { return cast.master_codec != master; });
    if (casts.empty()) return;
    const auto is_unmeasured = [&](const CastWork& cast) {
      return cast.scaling == CastScaling::tensorwise &&
             (tensors.empty() || tensors[cast.tensor].is_staged ||
              !kernels::cuda::update_measures_cast(tensors[cast.tensor].formats));
    };
    const auto others = std::stable_partition(casts.begin(), casts.end(), is_unmeasured);
    const auto has = [&](CastScaling scaling) {
      return std::ranges::count(others, casts.end(), scaling, &CastWork::scaling) > 0;
    };
    needs_update_maxima_ = needs_update_maxima_ || has(CastScaling::tensorwise);
    const std::vector<kernels::Chunk> patches = patches_of(casts);
    launches_.push_back(
        {.casts = arrays_.copy(casts),
         .cast_count = static_cast<uint32_t>(casts.size()),
         .master_codec = master,
         .patches = arrays_.copy(patches),
         .patch_count = static_cast<uint32_t>(patches.size()),
         .unmeasured_patches = static_cast<uint32_t>(patches_of({casts.begin(), others}).size()),
         .any_delayed = has(CastScaling::delayed),
         .amax_bits = amax_bits_,
         .outcome = nullptr,
         .inputs = nullptr});
  }

  Backend& owner_;
  DeviceArrays arrays_;
  std::vector<kernels::cuda::CastArguments> launches_;  // one for each format of master
  uint32_t* amax_bits_ = nullptr;
  size_t maxima_count_ = 0;
  bool needs_update_maxima_ = false;
};

}  // namespace optbench::backend
