#include "lib/subject/drive/step_gradients.h"

#include <algorithm>
#include <utility>

#include "lib/core/host/vectorised.h"

namespace optbench::subject {
namespace {

bool may_be_narrowed(const RunSettings& recipe, const Storage& storage) {
  return storage.grad != DType::fp32 || recipe.loss_scaling.dynamic ||
         recipe.loss_scaling.scale != 1;
}

OPTBENCH_VECTORISED int64_t count_zeros(std::span<const float> values) {
  return std::count(values.begin(), values.end(), 0.0F);
}

}  // namespace

int StepGradients::kept_bytes(const RunSettings& recipe, const Storage& storage) {
  return may_be_narrowed(recipe, storage) ? 8 : 4;
}

StepGradients::StepGradients(const RunLayout& layout, const RunSettings& recipe,
                             const workload::GradientSource& source, GradientReader read_reduced)
    : layout_(layout),
      recipe_(recipe),
      read_reduced_(std::move(read_reduced)),
      workspaces_(layout.threads, {workload::GradientTree(source)}) {
  // A network holds its own gradients, and a summation bound needs the tree's exact sums too.
  if (layout.copies != Copies::state_and_gradients || source.is_trained() || layout.summation_depth)
    return;
  kept_iterations_.resize(layout.slices.size());
  kept_unnarrowed_ = SliceValues(layout);
  if (layout.any_storage(std::bind_front(&may_be_narrowed, std::cref(recipe))))
    kept_stored_ = SliceValues(layout);
}

void StepGradients::make_from_source(const StepHeader& header, StepSlice& slice) {
  const workload::GradientTree::Request request{header.iteration,
                                                slice.range.tensor,
                                                slice.elements(),
                                                slice.range.length,
                                                slice.tensor->storage.grad,
                                                header.loss_scale,
                                                layout_.summation_depth.has_value()};
  const bool keeps = !kept_iterations_.empty();
  if (keeps && kept_iterations_[slice.index] == header.iteration) {
    slice.unnarrowed_grad = kept_unnarrowed_.of(slice);
    slice.grad = request.is_narrowed() ? kept_stored_.of(slice) : slice.unnarrowed_grad;
    return;
  }
  workload::GradientTree& tree = workspaces_[slice.thread].tree;
  tree.sum_all(request);
  slice.grad = tree.stored();
  slice.unnarrowed_grad = tree.unnarrowed();
  slice.reduction.exact = tree.exact();
  slice.reduction.magnitude = tree.magnitude();
  slice.reduction.divisor = tree.divisor();
  if (!keeps) return;
  std::ranges::copy(slice.unnarrowed_grad, kept_unnarrowed_.of(slice).begin());
  if (request.is_narrowed()) std::ranges::copy(slice.grad, kept_stored_.of(slice).begin());
  kept_iterations_[slice.index] = header.iteration;
}

void StepGradients::make(const StepHeader& header, StepSlice& slice) {
  const SliceRange& range = slice.range;
  if (header.steps[range.tensor] == 0) return;
  const TensorRecord& tensor = layout_.tensors[range.tensor];
  Workspace& space = workspaces_[slice.thread];
  if (recipe_.withholds(header.iteration, range.tensor)) {
    space.zeros.resize(range.length);
    slice.grad = slice.unnarrowed_grad = space.zeros;
  } else {
    make_from_source(header, slice);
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
  sums.zeros += count_zeros(slice.grad);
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
