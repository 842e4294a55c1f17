#include "lib/subject/drive/live_run.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "lib/reference/rounding.h"

namespace optbench::subject {
namespace {

// Equal bits, or both NaN.
bool are_alike(std::span<const float> a, std::span<const float> b) {
  if (a.size() != b.size()) return false;
  return a.empty() || std::memcmp(a.data(), b.data(), a.size_bytes()) == 0 ||
         std::ranges::equal(a, b, [](float x, float y) {
           return (x == y && std::signbit(x) == std::signbit(y)) ||
                  (std::isnan(x) && std::isnan(y));
         });
}

// Whether a slot's values set a scale that covers more than their slice.
bool is_surveyed(const Storage& storage, Slot slot) {
  return storage.has(slot) && (storage.format(slot).scaled_per_tensor() ||
                               (slot == Slot::master && storage.has_fp8_param()));
}

}  // namespace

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
      workspaces_(layout.threads),
      first_maxima_(layout) {
  header_.rank = layout.peers == nullptr ? 0 : layout.peers->rank();
}

void LiveRun::for_each_slice(const std::function<void(StepSlice&)>& visit) {
  pool_.for_each(layout_.slices.size(), [&](size_t index, size_t thread) {
    StepSlice slice = slice_at(layout_, index, thread);
    visit(slice);
  });
}

void LiveRun::keep_first_state() {
  for (const Slot slot : kSlots) {
    if (layout_.any_storage([&](const Storage& storage) { return storage.has(slot); }))
      previous_[slot] = SliceValues(layout_);
  }
  for_each_slice([&](const StepSlice& slice) {
    for (const Slot slot : kSlots) {
      if (slice.tensor->storage.has(slot))
        state_.read_state(slice.range.tensor, slot, slice.range.begin, previous_[slot].of(slice));
    }
  });
}

// The reference's first state stands in for the subject's. Where they differ, one slice of the
// subject's is kept, so that the checks see the difference.
void LiveRun::begin_streaming() {
  for_each_slice([&](const StepSlice& slice) {
    if (!is_surveyed(slice.tensor->storage, Slot::master)) return;
    StateView first;
    first[Slot::master] = first_weights(slice, false);
    first_maxima_.raise(slice, first);
  });
  std::mutex mutex;
  for_each_slice([&](const StepSlice& slice) {
    const StateView expected = first_state(slice, first_weights(slice, false)).view();
    const StateView actual = state_of(state_, slice, false, workspaces_[slice.thread].after);
    if (std::ranges::all_of(kSlots,
                            [&](Slot slot) { return are_alike(expected[slot], actual[slot]); }))
      return;
    const std::lock_guard lock(mutex);
    if (wrong_slice_ && *wrong_slice_ < slice.index) return;
    wrong_slice_ = slice.index;
    wrong_start_.assign(slice.tensor->storage, actual);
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
  if (header_.iteration == 0 && !layout_.is_streamed()) keep_first_state();
  // A run that is only timed has no observers, and is never swept.
  if (header_.iteration == 0 && layout_.is_streamed() && recall_) begin_streaming();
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
  if (layout_.is_streamed()) steps_.emplace_back(header_, layout_);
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
  for_each_slice([&](StepSlice& slice) {
    gradients_.make(header_, slice);
    visit(slice);
  });
}

std::span<const float> LiveRun::first_weights(const StepSlice& slice, bool negated) {
  Workspace& space = workspaces_[slice.thread];
  FloatBuffer& values = negated ? space.negated_weights : space.weights;
  values.resize(slice.range.length);
  make_weights(workload_.weights, slice.range.tensor, slice.tensor->storage, slice.elements(),
               negated, values);
  return values;
}

reference::StoredState& LiveRun::first_state(const StepSlice& slice,
                                             std::span<const float> weights) {
  reference::StoredState& state = workspaces_[slice.thread].replayed;
  state.start(slice.tensor->storage, weights, first_maxima_.of(slice)[Slot::master]);
  return state;
}

StateView LiveRun::replayed_state(const StepSlice& slice, bool recalls) {
  const size_t tensor = slice.range.tensor;
  const std::span<const float> weights = first_weights(slice, false);
  reference::StoredState& state = first_state(slice, weights);
  if (wrong_slice_ == slice.index) state = wrong_start_;
  for (size_t index = 0; index + 1 < steps_.size(); ++index) {
    const auto& [header, maxima] = steps_[index];
    StepSlice then = slice;
    then.before = state.view();
    if (index == 0) then.initial_weights = weights;
    gradients_.make(header, then);
    if (recalls) recall_(header, then);
    if (!header.updates(tensor)) continue;
    state.advance(header.update(*slice.tensor, tensor), then.grad);
    state.store({layout_.seed, tensor, header.steps[tensor], slice.elements()}, maxima.of(slice));
  }
  return state.view();
}

StateView LiveRun::kept_state(const StepSlice& slice) const {
  StateView state;
  for (const Slot slot : kSlots) {
    if (slice.tensor->storage.has(slot)) state[slot] = previous_[slot].of(slice);
  }
  return state;
}

// Keeps what the next step's `before` is made from. It overwrites this step's.
void LiveRun::carry_over(const StepSlice& slice) {
  const size_t tensor = slice.range.tensor;
  if (!layout_.is_streamed()) {
    for (const Slot slot : kSlots) {
      if (!slice.after[slot].empty())
        std::ranges::copy(slice.after[slot], previous_[slot].of(slice).begin());
    }
  } else if (slice.tensor->storage.has_tensor_scale() && header_.updates(tensor)) {
    reference::StoredState& state = workspaces_[slice.thread].replayed;
    state.advance(header_.update(*slice.tensor, tensor), slice.grad);
    steps_.back().maxima.raise(slice, state.view());
  }
}

StateView LiveRun::state_of(const StateReader& state, const StepSlice& slice, bool is_survey,
                            PerSlot<FloatBuffer>& buffers) {
  const Storage& storage = slice.tensor->storage;
  StateView view;
  for (const Slot slot : kSlots) {
    if (!storage.has(slot) || (is_survey && !is_surveyed(storage, slot))) continue;
    buffers[slot].resize(slice.range.length);
    state.read_state(slice.range.tensor, slot, slice.range.begin, buffers[slot]);
    view[slot] = buffers[slot];
  }
  return view;
}

void LiveRun::sweep(const SliceVisitor& visit, bool last) {
  for_each_slice([&](StepSlice& slice) {
    Workspace& space = workspaces_[slice.thread];
    slice.before = layout_.is_streamed() ? replayed_state(slice, last) : kept_state(slice);
    gradients_.make(header_, slice);
    if (header_.iteration == 1 && (last || is_surveyed(slice.tensor->storage, Slot::master))) {
      if (recipe_.reload == Reload::state_dict && !slice.tensor->frozen)
        slice.initial_model = first_weights(slice, true);
      slice.initial_weights = first_weights(slice, false);
    }
    slice.after = state_of(state_, slice, !last, space.after);
    if (resumed() != nullptr && last)
      slice.resumed = state_of(*resumed(), slice, false, space.resumed);
    visit(slice);
    if (last && header_.iteration < layout_.iterations) carry_over(slice);
  });
}

}  // namespace optbench::subject
