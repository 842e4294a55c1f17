#include "lib/subject/drive/live_run.h"

#include <algorithm>
#include <cmath>

#include "lib/reference/rounding.h"

namespace optbench::subject {

void make_weights(const workload::Weights& weights, size_t tensor, const Storage& storage,
                  const ElementMap& elements, bool negated, std::span<float> values) {
  elements.for_each_run(
      values, [&](int64_t first, std::span<float> run) { weights.fill(tensor, first, run); });
  reference::round_nearest(storage.model_dtype(), values);
  if (negated) std::transform(values.begin(), values.end(), values.begin(), std::negate());
}

LiveRun::LiveRun(const RunLayout& layout, RunSettings recipe, const Workload& workload,
                 const StateReader& state, ThreadPool& pool, GradientReader read_reduced)
    : layout_(layout),
      recipe_(std::move(recipe)),
      workload_(workload),
      pool_(pool),
      gradients_(layout, recipe_, workload.gradients, std::move(read_reduced)),
      state_(state),
      controller_(recipe_.loss_scaling, layout.tensors.size()),
      workspaces_(layout.threads) {
  header_.rank = layout.peers == nullptr ? 0 : layout.peers->rank();
}

void LiveRun::keep_first_state() {
  for (const Slot slot : kSlots) {
    if (layout_.any_storage([&](const Storage& storage) { return storage.has(slot); }))
      previous_[slot] = FloatArray(layout_.elements);
  }
  pool_.for_each(layout_.slices.size(), [&](size_t index, size_t /*thread*/) {
    const SliceRange& range = layout_.slices[index];
    for (const Slot slot : kSlots) {
      if (layout_.tensors[range.tensor].storage.has(slot))
        state_.read_state(range.tensor, slot, range.begin, kept(slot, range));
    }
  });
}

void LiveRun::plan_step() {
  ++header_.iteration;
  header_.step = controller_.applied() + 1;
  header_.steps.resize(layout_.tensors.size());
  for (size_t tensor = 0; tensor < layout_.tensors.size(); ++tensor) {
    const bool lacks_gradient =
        !workload_.gradients.has_gradient(header_.iteration, tensor) ||
        layout_.tensors[tensor].frozen ||
        (!recipe_.keeps_gradients && recipe_.withholds(header_.iteration, tensor));
    header_.steps[tensor] = lacks_gradient ? 0 : controller_.updates_of(tensor) + 1;
  }
  header_.groups.clear();
  for (const ParamGroup& group : recipe_.groups)
    header_.groups.push_back(
        reference::values_in_force(group, recipe_.schedule, controller_.applied()));
  header_.variants = recipe_.variants;
  // Until its first update, the parameter is not what the master was reloaded to.
  header_.edited = recipe_.reload == Reload::state_dict && header_.step == 1;
  header_.max_norm = recipe_.max_norm;
  header_.loss_scale = controller_.loss_scale();
  header_.dynamic_scale = recipe_.loss_scaling.dynamic;
  header_.norms.reset();
}

const StepHeader* LiveRun::next() {
  if (header_.iteration == layout_.iterations) return nullptr;
  if (!recipe_.low_memory && header_.iteration == 0) keep_first_state();
  if (recipe_.low_memory && header_.iteration > 0) earlier_.push_back(header_);
  plan_step();
  take_step(header_);
  if (!header_.norms) throw std::runtime_error("the subject stepped without calling its closure");
  header_.skipped = !std::isfinite(header_.norms->stored);
  header_.grad_scale =
      reference::gradient_scale(header_.norms->stored, header_.max_norm, header_.loss_scale);
  if (layout_.promises.own_norm && !header_.skipped) follow_reported_norm();
  if (workload_.baselines != nullptr)
    header_.losses = workload_.baselines->advance(header_, recipe_);
  controller_.record(header_.skipped, header_.steps);
  return &header_;
}

// Another optimizer's norm has roundings of its own, which grad_norm bounds at every step.
void LiveRun::follow_reported_norm() {
  const std::optional<float> reported = header_.report.grad_norm;
  if (overflows_in_fp32(std::pow(header_.norms->stored * header_.loss_scale, 2), reported)) {
    header_.skipped = header_.report.skipped;
    if (header_.max_norm > 0) header_.grad_scale = 0;
  } else if (reported && std::isfinite(*reported)) {
    header_.grad_scale = reference::gradient_scale(*reported, header_.max_norm, header_.loss_scale);
  }
}

void LiveRun::for_each_gradient(const SliceVisitor& visit) {
  pool_.for_each(layout_.slices.size(), [&](size_t index, size_t thread) {
    StepSlice slice = slice_at(layout_, index, thread);
    gradients_.make(header_, slice);
    visit(slice);
  });
}

std::span<const float> LiveRun::first_weights(const StepSlice& slice, bool negated) {
  Workspace& space = workspaces_[slice.thread];
  std::vector<float>& values = negated ? space.negated_weights : space.weights;
  values.resize(slice.range.length);
  make_weights(workload_.weights, slice.range.tensor, slice.tensor->storage, slice.elements(),
               negated, values);
  return values;
}

std::span<float> LiveRun::kept(Slot slot, const SliceRange& range) const {
  return previous_[slot].span(layout_.tensors[range.tensor].offset + range.begin, range.length);
}

StateView LiveRun::state_before(const StepSlice& slice) {
  const SliceRange& range = slice.range;
  const TensorRecord& tensor = *slice.tensor;
  if (!recipe_.low_memory) {
    StateView state;
    for (const Slot slot : kSlots) {
      if (tensor.storage.has(slot)) state[slot] = kept(slot, range);
    }
    return state;
  }
  reference::StoredState& replayed = workspaces_[slice.thread].replayed;
  replayed.start(tensor.storage, first_weights(slice, false), 0);
  for (const StepHeader& header : earlier_) {
    if (!header.updates(range.tensor)) continue;
    StepSlice then = slice;
    gradients_.make(header, then);
    replayed.advance(header.update(tensor, range.tensor), then.grad);
    replayed.store({layout_.seed, range.tensor, header.steps[range.tensor], slice.elements()}, {});
  }
  return replayed.view();
}

StateView LiveRun::state_of(const StateReader& state, const SliceRange& range,
                            PerSlot<std::vector<float>>& buffers) const {
  StateView view;
  for (const Slot slot : kSlots) {
    if (!layout_.tensors[range.tensor].storage.has(slot)) continue;
    buffers[slot].resize(range.length);
    state.read_state(range.tensor, slot, range.begin, buffers[slot]);
    view[slot] = buffers[slot];
  }
  return view;
}

void LiveRun::sweep(const SliceVisitor& visit, bool last) {
  pool_.for_each(layout_.slices.size(), [&](size_t index, size_t thread) {
    Workspace& space = workspaces_[thread];
    StepSlice slice = slice_at(layout_, index, thread);
    slice.before = state_before(slice);
    gradients_.make(header_, slice);
    if (header_.iteration == 1) {
      if (recipe_.reload == Reload::state_dict && !slice.tensor->frozen)
        slice.initial_model = first_weights(slice, true);
      slice.initial_weights = first_weights(slice, false);
    }
    slice.after = state_of(state_, slice.range, space.after);
    if (resumed() != nullptr && last)
      slice.resumed = state_of(*resumed(), slice.range, space.resumed);
    visit(slice);
    if (!last || recipe_.low_memory) return;
    for (const Slot slot : kSlots) {
      if (!slice.after[slot].empty())
        std::copy(slice.after[slot].begin(), slice.after[slot].end(),
                  kept(slot, slice.range).begin());
    }
  });
}

}  // namespace optbench::subject
