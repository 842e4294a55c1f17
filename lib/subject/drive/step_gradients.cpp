#include "lib/subject/drive/step_gradients.h"

#include <algorithm>
#include <utility>

namespace optbench::subject {

StepGradients::StepGradients(const RunLayout& layout, const RunSettings& recipe,
                             const workload::GradientSource& source, GradientReader read_reduced)
    : layout_(layout),
      recipe_(recipe),
      read_reduced_(std::move(read_reduced)),
      workspaces_(layout.threads, {workload::GradientTree(source)}) {}

void StepGradients::make(const StepHeader& header, StepSlice& slice) {
  const SliceRange& range = slice.range;
  if (header.steps[range.tensor] == 0) return;
  const TensorRecord& tensor = layout_.tensors[range.tensor];
  Workspace& space = workspaces_[slice.thread];
  if (recipe_.withholds(header.iteration, range.tensor)) {
    space.zeros.resize(range.length);
    slice.grad = slice.unnarrowed_grad = space.zeros;
  } else {
    space.tree.sum_all({header.iteration, range.tensor, tensor.elements().from(range.begin),
                        range.length, tensor.storage.grad, header.loss_scale,
                        layout_.summation_depth.has_value()});
    slice.grad = space.tree.stored();
    slice.unnarrowed_grad = space.tree.unnarrowed();
    slice.reduction.exact = space.tree.exact();
    slice.reduction.magnitude = space.tree.magnitude();
    slice.reduction.divisor = space.tree.divisor();
  }
  if (!read_reduced_) return;
  space.reduced.resize(range.length);
  read_reduced_(range.tensor, range.begin, space.reduced);
  slice.reduction.one_rank = slice.grad;
  slice.reduction.reduced = space.reduced;
  if (!layout_.summation_depth) return;

  const bool is_narrowed = slice.grad.data() != slice.unnarrowed_grad.data();
  slice.grad = space.reduced;
  if (tensor.storage.grad != DType::fp32 || !layout_.loss_scale_is_exact) return;
  // Nothing was narrowed, so the FP32 run takes the same sum, to stay bit for bit.
  slice.unnarrowed_grad = slice.grad;
  if (!is_narrowed) return;
  space.unscaled = space.reduced;
  for (float& value : space.unscaled) value /= static_cast<float>(header.loss_scale);
  slice.unnarrowed_grad = space.unscaled;
}

void StepGradients::count(const StepSlice& slice) {
  Sums& sums = workspaces_[slice.thread].sums;
  sums.stored.add(slice.grad);
  sums.zeros += std::count(slice.grad.begin(), slice.grad.end(), 0.0F);
  if (slice.grad.data() != slice.unnarrowed_grad.data()) sums.unnarrowed.add(slice.unnarrowed_grad);
}

TrueNorms StepGradients::collect_norms(const StepHeader& header) {
  Sums own;
  for (Workspace& space : workspaces_) own.add(std::exchange(space.sums, {}));
  Sums all;
  for (const Sums& sums : layout_.from_each_rank("the reference's norm", own)) all.add(sums);
  const bool apart = header.loss_scale != 1 || layout_.any_storage([](const Storage& storage) {
    return storage.grad != DType::fp32;
  });
  return {reference::gradient_norm(all.stored, header.loss_scale),
          reference::gradient_norm(apart ? all.unnarrowed : all.stored, 1), all.zeros};
}

void StepGradients::Sums::add(const Sums& other) {
  unnarrowed.add(other.unnarrowed);
  stored.add(other.stored);
  zeros += other.zeros;
}

}  // namespace optbench::subject
