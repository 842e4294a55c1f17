// Hands out the steps of a subject that is driven through a workload.
#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "lib/core/host/thread_pool.h"
#include "lib/reference/controller.h"
#include "lib/step/slice_values.h"
#include "lib/step/tensor_maxima.h"
#include "lib/subject/drive/step_gradients.h"
#include "lib/subject/drive/training_baselines.h"
#include "lib/subject/subject.h"
#include "lib/workload/weights.h"

namespace optbench::subject {

struct Workload {
  const workload::Weights& weights;
  workload::GradientSource& gradients;
  TrainingBaselines* baselines = nullptr;  // of a trained workload
};

// A tensor's first weights, as its dtype holds them; or their negatives, to start a reload from.
void make_weights(const workload::Weights& weights, size_t tensor, const Storage& storage,
                  const ElementMap& elements, bool negated, std::span<float> values);

// Plans each step as the reference would, and has a subclass make the subject take it. Everything
// that a run is given must outlive the run.
class LiveRun : public StepSource {
 public:
  const RunLayout& layout() const final { return layout_; }
  const StepHeader* next() final;
  void sweep(const SliceVisitor& visit, bool last) final;
  void recall_with(const StepVisitor& recall) final { recall_ = recall; }

 protected:
  LiveRun(const RunLayout& layout, RunSettings recipe, const Workload& workload,
          const StateReader& state, ThreadPool& pool, GradientReader read_reduced = nullptr);

  // Has the subject take the step that the header plans, and sets its reports and norms.
  virtual void take_step(StepHeader& header) = 0;
  // The copy that was loaded from a checkpoint, if there is one. Each slice carries its state too.
  virtual const StateReader* resumed() const { return nullptr; }

  // Calls `visit` with each slice's range and gradients, from several threads.
  void for_each_gradient(const SliceVisitor& visit);

  const RunLayout& layout_;
  const RunSettings recipe_;
  const Workload workload_;
  ThreadPool& pool_;
  StepGradients gradients_;

 private:
  struct Workspace {
    FloatBuffer weights;
    FloatBuffer negated_weights;
    PerSlot<FloatBuffer> after;
    PerSlot<FloatBuffer> resumed;
    reference::StoredState replayed;
  };

  // A step that a streamed run takes again, with the maxima that its tensors' scales come from.
  struct ReplayedStep {
    ReplayedStep(StepHeader planned, const RunLayout& layout)
        : header(std::move(planned)), maxima(layout) {}

    StepHeader header;
    TensorMaxima maxima;
  };

  void for_each_slice(const std::function<void(StepSlice&)>& visit);
  void keep_first_state();
  void begin_streaming();
  void plan_step();
  void follow_reported_norm();
  std::span<const float> first_weights(const StepSlice& slice, bool negated);
  reference::StoredState& first_state(const StepSlice& slice, std::span<const float> weights);
  StateView replayed_state(const StepSlice& slice, bool recalls);
  StateView kept_state(const StepSlice& slice) const;
  void carry_over(const StepSlice& slice);
  static StateView state_of(const StateReader& state, const StepSlice& slice, bool is_survey,
                            PerSlot<FloatBuffer>& buffers);

  const StateReader& state_;
  reference::Controller controller_;
  std::vector<Workspace> workspaces_;
  StepHeader header_;
  PerSlot<SliceValues> previous_;  // unless the run is streamed

  // The rest is for a streamed run.
  StepVisitor recall_;
  std::deque<ReplayedStep> steps_;  // the current one is last
  TensorMaxima first_maxima_;
  // The first slice in which the subject did not start as the reference does, and what it held.
  std::optional<size_t> wrong_slice_;
  reference::StoredState wrong_start_;
};

}  // namespace optbench::subject
