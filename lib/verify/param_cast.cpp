#include "lib/verify/param_cast.h"

#include "lib/reference/rounding.h"

namespace optbench::verify {

ParamCast::ParamCast(const RunLayout& layout) : buffers_(layout.threads) {
  for (size_t index = 0; index < layout.tensors.size(); ++index) {
    const subject::TensorRecord& tensor = layout.tensors[index];
    if (!tensor.storage.has_fp8_param()) continue;
    const reference::Fp8Quantiser fresh(tensor.storage.fp8, reference::Operand::weight,
                                        as_matrix(tensor.shape));
    matrices_.emplace(index, Matrix{fresh, fresh});
  }
}

std::span<float> ParamCast::as_bf16(const StepSlice& slice, std::span<const float> master) {
  std::vector<float>& values = buffers_[slice.thread];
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
    quantiser.measure(slice.range.begin, values);
  };
  if (header.iteration == 1) measure(matrix.first, slice.before[Slot::master]);
  if (is_updated(header, slice)) measure(matrix.current, slice.after[Slot::master]);
}

void ParamCast::end_survey(const StepHeader& header) {
  if (header.iteration != 1) return;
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
  const std::span<float> values = as_bf16(slice, master);
  matrices_.at(slice.range.tensor).current.quantise(slice.range.begin, values);
  return values;
}

std::span<const float> ParamCast::initial(const StepSlice& slice) {
  const std::span<float> values = as_bf16(slice, slice.before[Slot::master]);
  matrices_.at(slice.range.tensor).first.quantise(slice.range.begin, values);
  return values;
}

}  // namespace optbench::verify
