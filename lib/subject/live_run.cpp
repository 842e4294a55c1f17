#include "lib/subject/live_run.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "lib/reference/rounding.h"

namespace optbench::subject {

LiveRun::LiveRun(const RunLayout& layout, Recipe recipe, const workload::Weights& weights,
                 const workload::Gradients& gradients, Subject& subject, ThreadPool& pool)
    : layout_(layout),
      recipe_(std::move(recipe)),
      weights_(weights),
      gradients_(gradients),
      subject_(subject),
      pool_(pool),
      workspaces_(layout.threads) {
  pool_.for_each(layout_.slices.size(), [&](size_t index, size_t thread) {
    const SliceRange& range = layout_.slices[index];
    subject_.write_weights(range.tensor, range.begin, make_weights(range, workspaces_[thread]));
  });
  subject_.start();
  if (recipe_.low_memory) return;
  for (const Slot slot : kSlots) {
    const auto has_slot = [&](const TensorRecord& tensor) { return tensor.storage.has(slot); };
    if (std::any_of(layout_.tensors.begin(), layout_.tensors.end(), has_slot)) {
      previous_[slot] = FloatArray(layout_.elements);
    }
  }
  pool_.for_each(layout_.slices.size(), [&](size_t index, size_t /*thread*/) {
    const SliceRange& range = layout_.slices[index];
    for (const Slot slot : kSlots) {
      if (layout_.tensors[range.tensor].storage.has(slot)) {
        subject_.read_state(range.tensor, slot, range.begin, kept(slot, range));
      }
    }
  });
}

std::span<const float> LiveRun::make_weights(const SliceRange& range, Workspace& space) const {
  space.weights.resize(range.length);
  weights_.fill(range.tensor, range.begin, space.weights);
  reference::round_nearest(layout_.tensors[range.tensor].storage.format(Slot::param).dtype,
                           space.weights);
  return space.weights;
}

// Made again for each use: that costs no memory, and the subject cannot have changed it.
std::span<const float> LiveRun::make_gradient(int64_t iteration, const SliceRange& range,
                                              Workspace& space) const {
  space.unnarrowed_grad.resize(range.length);
  gradients_.fill(iteration, range.tensor, range.begin, space.unnarrowed_grad);
  const DType dtype = layout_.tensors[range.tensor].storage.grad;
  if (dtype == DType::fp32) return space.unnarrowed_grad;
  space.grad = space.unnarrowed_grad;
  reference::round_nearest(dtype, space.grad);
  return space.grad;
}

TrueNorms LiveRun::feed_gradients(int64_t iteration) {
  const bool narrowed =
      std::any_of(layout_.tensors.begin(), layout_.tensors.end(),
                  [](const TensorRecord& tensor) { return tensor.storage.grad != DType::fp32; });
  pool_.for_each(layout_.slices.size(), [&](size_t index, size_t thread) {
    const SliceRange& range = layout_.slices[index];
    Workspace& space = workspaces_[thread];
    const std::span<const float> grad = make_gradient(iteration, range, space);
    space.stored_squares.add(grad);
    if (narrowed) space.unnarrowed_squares.add(space.unnarrowed_grad);
    subject_.write_gradient(range.tensor, range.begin, grad);
  });
  reference::SumOfSquares stored;
  reference::SumOfSquares unnarrowed;
  for (Workspace& space : workspaces_) {
    stored.add(std::exchange(space.stored_squares, {}));
    unnarrowed.add(std::exchange(space.unnarrowed_squares, {}));
  }
  return {reference::gradient_norm(stored, 1),
          reference::gradient_norm(narrowed ? unnarrowed : stored, 1)};
}

const StepHeader* LiveRun::next() {
  if (header_.iteration == layout_.iterations) return nullptr;
  if (recipe_.low_memory && header_.iteration > 0 && !header_.skipped) earlier_.push_back(header_);
  const TrueNorms norms = feed_gradients(++header_.iteration);
  header_.step = applied_ + 1;
  header_.skipped = !std::isfinite(norms.stored);
  header_.groups = recipe_.groups;
  header_.max_norm = recipe_.max_norm;
  header_.grad_scale =
      reference::gradient_scale(norms.stored, recipe_.max_norm, header_.loss_scale);
  header_.norms = norms;
  header_.report = subject_.step();
  if (!header_.skipped) ++applied_;
  return &header_;
}

std::span<float> LiveRun::kept(Slot slot, const SliceRange& range) const {
  return previous_[slot].span(layout_.tensors[range.tensor].offset + range.begin, range.length);
}

StateView LiveRun::state_before(const SliceRange& range, Workspace& space) const {
  const TensorRecord& tensor = layout_.tensors[range.tensor];
  if (!recipe_.low_memory) {
    StateView state;
    for (const Slot slot : kSlots) {
      if (tensor.storage.has(slot)) state[slot] = kept(slot, range);
    }
    return state;
  }
  space.replayed.start(tensor.storage, make_weights(range, space), 0);
  for (const StepHeader& header : earlier_) {
    space.replayed.advance(header.adam<float>(tensor),
                           make_gradient(header.iteration, range, space));
    space.replayed.store({layout_.seed, range.tensor, header.step, range.begin}, {});
  }
  return space.replayed.view();
}

void LiveRun::sweep(const SliceVisitor& visit, bool last) {
  pool_.for_each(layout_.slices.size(), [&](size_t index, size_t thread) {
    const SliceRange& range = layout_.slices[index];
    Workspace& space = workspaces_[thread];
    StepSlice slice;
    slice.index = index;
    slice.thread = thread;
    slice.range = range;
    slice.tensor = &layout_.tensors[range.tensor];
    slice.before = state_before(range, space);
    slice.grad = make_gradient(header_.iteration, range, space);
    slice.unnarrowed_grad = space.unnarrowed_grad;
    if (header_.iteration == 1) slice.initial_weights = make_weights(range, space);
    for (const Slot slot : kSlots) {
      if (!slice.tensor->storage.has(slot)) continue;
      space.after[slot].resize(range.length);
      subject_.read_state(range.tensor, slot, range.begin, space.after[slot]);
      slice.after[slot] = space.after[slot];
    }
    visit(slice);
    if (!last || recipe_.low_memory) return;
    for (const Slot slot : kSlots) {
      if (slice.after[slot].empty()) continue;
      std::copy(slice.after[slot].begin(), slice.after[slot].end(), kept(slot, range).begin());
    }
  });
}

}  // namespace optbench::subject
