#include "lib/subject/live_run.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "lib/reference/rounding.h"

namespace optbench::subject {

LiveRun::LiveRun(const RunLayout& layout, Recipe recipe, const Workload& workload, Subject& subject,
                 ThreadPool& pool)
    : layout_(layout),
      recipe_(std::move(recipe)),
      workload_(workload),
      subject_(subject),
      pool_(pool),
      controller_(recipe_.loss_scaling, layout.tensors.size()),
      workspaces_(layout.threads) {
  give_weights();
  if (!recipe_.low_memory) keep_first_state();
}

void LiveRun::give_weights() {
  const auto write_all = [&](bool negated) {
    pool_.for_each(layout_.slices.size(), [&](size_t index, size_t thread) {
      const SliceRange& range = layout_.slices[index];
      Workspace& space = workspaces_[thread];
      const bool negates = negated && !layout_.tensors[range.tensor].frozen;
      subject_.write_weights(
          range.tensor, range.begin,
          negates ? make_negated_weights(range, space) : make_weights(range, space));
    });
  };
  write_all(recipe_.reload != Reload::none);
  subject_.start();
  if (recipe_.reload == Reload::model) {
    write_all(false);
    subject_.reload(nullptr);
  } else if (recipe_.reload == Reload::state_dict) {
    subject_.reload([&](size_t tensor) {
      make_weights({tensor, 0, static_cast<size_t>(layout_.tensors[tensor].length)},
                   workspaces_[0]);
      return std::move(workspaces_[0].weights);
    });
  }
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
        subject_.read_state(range.tensor, slot, range.begin, kept(slot, range));
    }
  });
}

bool LiveRun::is_withheld(int64_t iteration, size_t tensor) const {
  return recipe_.intermittent[tensor] && (static_cast<size_t>(iteration) + tensor) % 3 == 0;
}

std::span<const float> LiveRun::make_weights(const SliceRange& range, Workspace& space) const {
  space.weights.resize(range.length);
  workload_.weights.fill(range.tensor, range.begin, space.weights);
  reference::round_nearest(layout_.tensors[range.tensor].storage.model_dtype(), space.weights);
  return space.weights;
}

std::span<const float> LiveRun::make_negated_weights(const SliceRange& range,
                                                     Workspace& space) const {
  const std::span<const float> weights = make_weights(range, space);
  space.negated_weights.resize(range.length);
  std::transform(weights.begin(), weights.end(), space.negated_weights.begin(), std::negate());
  return space.negated_weights;
}

// Made again for each use: that costs no memory, and the subject cannot have changed it.
std::span<const float> LiveRun::make_gradient(const StepHeader& header, const SliceRange& range,
                                              Workspace& space) const {
  space.unnarrowed_grad.resize(header.steps[range.tensor] == 0 ? 0 : range.length);
  if (space.unnarrowed_grad.empty()) return {};
  if (is_withheld(header.iteration, range.tensor)) {
    std::fill(space.unnarrowed_grad.begin(), space.unnarrowed_grad.end(), 0.0F);
  } else {
    workload_.gradients.fill(header.iteration, range.tensor, range.begin, space.unnarrowed_grad);
  }
  const DType dtype = layout_.tensors[range.tensor].storage.grad;
  if (dtype == DType::fp32 && header.loss_scale == 1) return space.unnarrowed_grad;
  space.grad = space.unnarrowed_grad;
  for (float& value : space.grad) value *= static_cast<float>(header.loss_scale);
  reference::round_nearest(dtype, space.grad);
  return space.grad;
}

void LiveRun::plan_step() {
  ++header_.iteration;
  header_.step = controller_.applied() + 1;
  header_.steps.resize(layout_.tensors.size());
  for (size_t tensor = 0; tensor < layout_.tensors.size(); ++tensor) {
    const bool lacks_gradient =
        layout_.tensors[tensor].frozen ||
        (!recipe_.keeps_gradients && is_withheld(header_.iteration, tensor));
    header_.steps[tensor] = lacks_gradient ? 0 : controller_.updates_of(tensor) + 1;
  }
  header_.groups.clear();
  for (const ParamGroup& group : recipe_.groups)
    header_.groups.push_back(
        reference::values_in_force(group, recipe_.schedule, controller_.applied()));
  header_.max_norm = recipe_.max_norm;
  header_.loss_scale = controller_.loss_scale();
  header_.dynamic_scale = recipe_.loss_scaling.dynamic;
}

void LiveRun::feed_gradients(Subject& subject, bool measures) {
  pool_.for_each(layout_.slices.size(), [&](size_t index, size_t thread) {
    const SliceRange& range = layout_.slices[index];
    Workspace& space = workspaces_[thread];
    const std::span<const float> grad = make_gradient(header_, range, space);
    if (!grad.empty() && !is_withheld(header_.iteration, range.tensor))
      subject.write_gradient(range.tensor, range.begin, grad);
    if (!measures) return;
    space.stored_squares.add(grad);
    space.zeros += std::count(grad.begin(), grad.end(), 0.0F);
    if (grad.data() != space.unnarrowed_grad.data())
      space.unnarrowed_squares.add(space.unnarrowed_grad);
  });
}

TrueNorms LiveRun::collect_norms() {
  reference::SumOfSquares stored;
  reference::SumOfSquares unnarrowed;
  int64_t zeros = 0;
  for (Workspace& space : workspaces_) {
    stored.add(std::exchange(space.stored_squares, {}));
    unnarrowed.add(std::exchange(space.unnarrowed_squares, {}));
    zeros += std::exchange(space.zeros, 0);
  }
  const bool apart = header_.loss_scale != 1 || layout_.any_storage([](const Storage& storage) {
    return storage.grad != DType::fp32;
  });
  return {reference::gradient_norm(stored, header_.loss_scale),
          reference::gradient_norm(apart ? unnarrowed : stored, 1), zeros};
}

const StepHeader* LiveRun::next() {
  if (header_.iteration == layout_.iterations) return nullptr;
  if (recipe_.low_memory && header_.iteration > 0) earlier_.push_back(header_);
  if (recipe_.resumes && header_.iteration > 0 && header_.iteration == layout_.iterations / 2)
    resumed_ = subject_.resumed_copy();
  plan_step();
  header_.norms.reset();
  header_.report = subject_.step([&] {
    const auto read = [&](size_t tensor, std::span<float> values) {
      subject_.read_state(tensor, Slot::param, 0, values);
    };
    const std::optional<double> loss = workload_.gradients.prepare(header_.iteration, read);
    feed_gradients(subject_, true);
    header_.norms = collect_norms();
    return loss;
  });
  if (!header_.norms) throw std::runtime_error("the subject stepped without calling its closure");
  if (resumed_) {
    header_.resumed_report = resumed_->step([&] {
      feed_gradients(*resumed_, false);
      return header_.report.loss;
    });
  }
  header_.skipped = !std::isfinite(header_.norms->stored);
  header_.grad_scale =
      reference::gradient_scale(header_.norms->stored, header_.max_norm, header_.loss_scale);
  if (workload_.baselines != nullptr) {
    std::vector<bool> withheld;
    for (size_t tensor = 0; tensor < layout_.tensors.size(); ++tensor)
      withheld.push_back(is_withheld(header_.iteration, tensor));
    header_.losses = workload_.baselines->advance(header_, withheld);
  }
  controller_.record(header_.skipped, header_.steps);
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
    if (!header.updates(range.tensor)) continue;
    space.replayed.advance(header.update(tensor, range.tensor),
                           make_gradient(header, range, space));
    space.replayed.store({layout_.seed, range.tensor, header.steps[range.tensor], range.begin}, {});
  }
  return space.replayed.view();
}

StateView LiveRun::state_of(const Subject& subject, const SliceRange& range,
                            PerSlot<std::vector<float>>& buffers) const {
  StateView state;
  for (const Slot slot : kSlots) {
    if (!layout_.tensors[range.tensor].storage.has(slot)) continue;
    buffers[slot].resize(range.length);
    subject.read_state(range.tensor, slot, range.begin, buffers[slot]);
    state[slot] = buffers[slot];
  }
  return state;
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
    slice.grad = make_gradient(header_, range, space);
    slice.unnarrowed_grad = space.unnarrowed_grad;
    if (header_.iteration == 1) {
      if (recipe_.reload == Reload::state_dict && !slice.tensor->frozen)
        slice.initial_model = make_negated_weights(range, space);
      slice.initial_weights = make_weights(range, space);
    }
    slice.after = state_of(subject_, range, space.after);
    if (resumed_ && last) slice.resumed = state_of(*resumed_, range, space.resumed);
    visit(slice);
    if (!last || recipe_.low_memory) return;
    for (const Slot slot : kSlots) {
      if (!slice.after[slot].empty())
        std::copy(slice.after[slot].begin(), slice.after[slot].end(), kept(slot, range).begin());
    }
  });
}

}  // namespace optbench::subject
