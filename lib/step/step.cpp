#include "lib/step/step.h"

#include <algorithm>
#include <utility>

namespace optbench::subject {

RunLayout::RunLayout(std::vector<TensorRecord> records, int64_t iteration_count, int thread_count,
                     int64_t slice_length)
    : tensors(std::move(records)),
      iterations(iteration_count),
      threads(static_cast<size_t>(thread_count)) {
  int64_t longest = 0;
  for (const TensorRecord& tensor : tensors)
    longest = std::max(longest, element_count(tensor.logical_shape()));
  for (TensorRecord& tensor : tensors) {
    tensor.longest_tensor = longest;
    tensor.length = tensor.piece ? tensor.piece->length : element_count(tensor.shape);
    tensor.offset = elements;
    elements += tensor.length;
  }
  // Short slices spread a small model over the cores; long ones mean fewer copies from a device.
  if (slice_length == 0)
    slice_length = elements < (1 << 22) ? 2048 : (elements < (1 << 28) ? kLongSlice : 65536);
  for (size_t index = 0; index < tensors.size(); ++index) {
    const int64_t length = tensors[index].length;
    const bool is_cut = tensors[index].storage.rule().reach == Reach::element;
    const int64_t most = is_cut ? slice_length : length;
    for (int64_t begin = 0; begin < length; begin += most)
      slices.push_back({index, begin, static_cast<size_t>(std::min(most, length - begin))});
  }
}

reference::Update TensorRecord::with_shape(reference::Update update) const {
  if (rule_of(update.values).reach == Reach::element) return update;
  update.shape = logical_shape();
  update.matrices = matrices.value_or(matrix_layout_of(update.shape));
  update.means = means;
  update.longest_tensor = longest_tensor;
  return update;
}

reference::Update StepHeader::update(const TensorRecord& record, size_t tensor) const {
  reference::Update made = update_at(record, steps[tensor], grad_scale);
  if (norms) made.gradient_norm = norms->stored * loss_scale * grad_scale;
  return made;
}

reference::Update StepHeader::update_at(const TensorRecord& record, int64_t t, float scale) const {
  reference::Update made = record.with_shape(variants.applied_to({groups[record.group], t, scale}));
  if (norms) made.gradient_norm = double{norms->unnarrowed} * scale;
  if (record.gradient_norm) made.gradient_norm = *record.gradient_norm * scale;
  return made;
}

void replay(StepSource& source, const std::vector<StepObserver*>& observers) {
  source.recall_with([observers](const StepHeader& earlier, const StepSlice& slice) {
    for (StepObserver* observer : observers) observer->recall(earlier, slice);
  });
  while (const StepHeader* header = source.next()) {
    std::vector<StepObserver*> surveyors;
    std::copy_if(observers.begin(), observers.end(), std::back_inserter(surveyors),
                 [](const StepObserver* observer) { return observer->wants_survey(); });
    for (StepObserver* observer : observers) observer->begin_step(*header);
    if (!surveyors.empty()) {
      source.sweep(
          [&](const StepSlice& slice) {
            for (StepObserver* observer : surveyors) observer->survey(*header, slice);
          },
          false);
      for (StepObserver* observer : surveyors) observer->end_survey(*header);
    }
    source.sweep(
        [&](const StepSlice& slice) {
          for (StepObserver* observer : observers) observer->observe(*header, slice);
        },
        true);
    for (StepObserver* observer : observers) observer->end_step(*header);
  }
  for (StepObserver* observer : observers) observer->end_run();
}

StepSlice slice_at(const RunLayout& layout, size_t index, size_t thread) {
  StepSlice slice;
  slice.index = index;
  slice.thread = thread;
  slice.range = layout.slices[index];
  slice.tensor = &layout.tensors[slice.range.tensor];
  return slice;
}

}  // namespace optbench::subject
