#include "lib/subject/drive/one_rank_run.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/subject/foreign_subject.h"

namespace optbench::subject {

OneRankRun::OneRankRun(const RunLayout& layout, RunSettings recipe, const Workload& workload,
                       Subject& subject, ThreadPool& pool)
    : LiveRun(layout, std::move(recipe), workload, subject, pool), subject_(subject) {
  write_weights(recipe_.reload != Reload::none);
  subject_.start();
  if (recipe_.reload == Reload::model) {
    write_weights(false);
    subject_.reload(nullptr);
  } else if (recipe_.reload == Reload::state_dict) {
    subject_.reload([&](size_t tensor) {
      std::vector<float> values(static_cast<size_t>(layout_.tensors[tensor].length));
      make_weights(workload_.weights, tensor, layout_.tensors[tensor].storage, {}, false, values);
      return values;
    });
  }
}

void OneRankRun::write_weights(bool negated) {
  std::vector<FloatBuffer> buffers(layout_.threads);
  pool_.for_each(layout_.slices.size(), [&](size_t index, size_t thread) {
    const SliceRange& range = layout_.slices[index];
    const TensorRecord& tensor = layout_.tensors[range.tensor];
    buffers[thread].resize(range.length);
    make_weights(workload_.weights, range.tensor, tensor.storage, {.first = range.begin},
                 negated && !tensor.frozen, buffers[thread]);
    subject_.write_weights(range.tensor, range.begin, buffers[thread]);
  });
}

void OneRankRun::feed(const StepHeader& header, Subject& subject) {
  for_each_gradient([&](const StepSlice& slice) {
    if (!slice.grad.empty() && !recipe_.withholds(header.iteration, slice.range.tensor))
      subject.write_gradient(slice.range.tensor, slice.range.begin, slice.grad);
    if (&subject == &subject_) gradients_.count(slice);
  });
}

void OneRankRun::take_step(StepHeader& header) {
  try {
    step_with_copy(header);
  } catch (const Unsupported& refusal) {
    if (header.iteration == 1) throw;
    // A job that had begun with this optimizer would have crashed here, so this is no skip.
    throw ResourceError(
        fmt::format("the subject gave up at step {}: {}", header.iteration, refusal.what()));
  }
}

void OneRankRun::step_with_copy(StepHeader& header) {
  if (recipe_.resumes && header.iteration > 1 && header.iteration - 1 == layout_.iterations / 2)
    resumed_ = subject_.resumed_copy();
  const StepSettings settings{header.groups, header.max_norm, header.loss_scale};
  subject_.set_settings(settings);
  header.report = subject_.step([&] {
    const std::optional<double> loss =
        workload_.gradients.prepare(header.iteration, [&](size_t tensor, std::span<float> values) {
          subject_.read_state(tensor, Slot::param, 0, values);
        });
    feed(header, subject_);
    header.norms = gradients_.collect_norms(header);
    return loss;
  });
  if (!resumed_) return;
  resumed_->set_settings(settings);
  header.resumed_report = resumed_->step([&] {
    feed(header, *resumed_);
    return header.report.loss;
  });
}

}  // namespace optbench::subject
