#include "lib/verify/param_cast.h"

#include <cstring>

#include "lib/reference/rounding.h"

namespace optbench::verify {

ParamCast::ParamCast(const RunLayout& layout) : peers_(layout.peers), buffers_(layout.threads) {
  for (size_t index = 0; index < layout.tensors.size(); ++index) {
    const subject::TensorRecord& tensor = layout.tensors[index];
    if (!tensor.storage.has_fp8_param()) continue;
    const reference::Fp8Quantiser fresh(tensor.storage.fp8, reference::Operand::weight,
                                        as_matrix(tensor.shape));
    matrices_.emplace(index, Matrix{fresh, fresh});
  }
}

std::span<float> ParamCast::as_bf16(const StepSlice& slice, std::span<const float> master) {
  FloatBuffer& values = buffers_[slice.thread];
  values.assign(master.begin(), master.end());
  reference::round_nearest(DType::bf16, values);
  return values;
}

void ParamCast::survey(const StepHeader& header, const StepSlice& slice) {
  if (!slice.tensor->storage.has_fp8_param()) return;
  Matrix& matrix = matrices_.at(slice.range.tensor);
  const auto measure = [&](reference::Fp8Quantiser& quantiser, std::span<const float> master) {
    const std::span<const float> values = as_bf16(slice, master);
    const std::lock_guard lock(mutex_);
    slice.elements().for_each_run(
        values, [&](int64_t first, std::span<const float> run) { quantiser.measure(first, run); });
  };
  if (header.iteration == 1) measure(matrix.first, slice.before[Slot::master]);
  if (is_updated(header, slice)) measure(matrix.current, slice.after[Slot::master]);
}

// Magnitudes order as their bits do.
void ParamCast::agree_on_maxima(reference::Fp8Quantiser Matrix::*which) {
  if (peers_ == nullptr) return;
  constexpr size_t kMostAtOnce = 1 << 22;
  for (auto& entry : matrices_) {
    for (std::span<float> rest = (entry.second.*which).maxima(); !rest.empty();) {
      const size_t count = std::min(kMostAtOnce, rest.size());
      std::vector<uint32_t> bits(count);
      std::memcpy(bits.data(), rest.data(), count * sizeof(float));
      peers_->all_reduce("the reference's FP8 maxima", bits.data(), count,
                         comm::Reduction::max_uint32);
      std::memcpy(rest.data(), bits.data(), count * sizeof(float));
      rest = rest.subspan(count);
    }
  }
}

std::span<const float> ParamCast::quantised(const reference::Fp8Quantiser& quantiser,
                                            const StepSlice& slice, std::span<float> values) {
  slice.elements().for_each_run(
      values, [&](int64_t first, std::span<float> run) { quantiser.quantise(first, run); });
  return values;
}

void ParamCast::end_survey(const StepHeader& header) {
  agree_on_maxima(&Matrix::current);
  if (header.iteration != 1) return;
  agree_on_maxima(&Matrix::first);
  for (auto& entry : matrices_) entry.second.current.remember(entry.second.first);
}

void ParamCast::end_step(const StepHeader& header) {
  for (auto& [tensor, matrix] : matrices_) {
    if (header.updates(tensor)) matrix.current.next_cast();
  }
}

std::span<const float> ParamCast::of(const StepSlice& slice, std::span<const float> master) {
  if (!slice.tensor->storage.has_fp8_param()) {
    buffers_[slice.thread].resize(master.size());
    reference::cast_to_param(slice.tensor->storage, master, buffers_[slice.thread]);
    return buffers_[slice.thread];
  }
  return quantised(matrices_.at(slice.range.tensor).current, slice, as_bf16(slice, master));
}

std::span<const float> ParamCast::initial(const StepSlice& slice) {
  return quantised(matrices_.at(slice.range.tensor).first, slice,
                   as_bf16(slice, slice.before[Slot::master]));
}

}  // namespace optbench::verify
