#include "lib/backend/cpu_casts.h"

#include <algorithm>

#include "lib/backend/chunks.h"

namespace optbench::backend {

using kernels::CastScaling;
using kernels::CastWork;

CpuCasts::CpuCasts(const kernels::cpu::KernelSet& kernels, ThreadPool& pool,
                   std::vector<CastWork> casts)
    : kernels_(kernels),
      pool_(pool),
      casts_(std::move(casts)),
      patches_(patches_of(casts_)),
      patch_amax_bits_(patches_.size()),
      amax_bits_(casts_.size()) {}

void CpuCasts::run(std::span<const kernels::TensorInput> inputs) {
  const auto is_due = [&](const CastWork& work) {
    return inputs.empty() || inputs[work.tensor].grad != nullptr;
  };
  pool_.for_each(patches_.size(), [&](size_t index, size_t /*thread*/) {
    const CastWork& work = casts_[patches_[index].tensor];
    const bool measures = work.scaling == CastScaling::tensorwise && is_due(work);
    patch_amax_bits_[index] = measures ? kernels_.measure_patch(work, patches_[index].index) : 0;
  });
  gather_maxima();
  pool_.for_each(patches_.size(), [&](size_t index, size_t /*thread*/) {
    const kernels::Chunk& patch = patches_[index];
    if (!is_due(casts_[patch.tensor])) return;
    patch_amax_bits_[index] =
        kernels_.cast_patch(casts_[patch.tensor], patch.index, amax_bits_[patch.tensor]);
  });
  gather_maxima();
  for (size_t cast = 0; cast < casts_.size(); ++cast) {
    if (casts_[cast].scaling == CastScaling::delayed && is_due(casts_[cast])) {
      kernels::advance_delayed_scale(casts_[cast], amax_bits_[cast]);
    }
  }
}

void CpuCasts::gather_maxima() {
  std::fill(amax_bits_.begin(), amax_bits_.end(), 0);
  for (size_t index = 0; index < patches_.size(); ++index) {
    uint32_t& amax = amax_bits_[patches_[index].tensor];
    amax = std::max(amax, patch_amax_bits_[index]);
  }
}

}  // namespace optbench::backend
