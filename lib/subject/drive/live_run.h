// Hands out the steps of a subject that is driven through a workload.
#pragma once

#include <vector>

#include "lib/core/host/host_memory.h"
#include "lib/core/host/thread_pool.h"
#include "lib/reference/controller.h"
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
    std::vector<float> weights;
    std::vector<float> negated_weights;
    PerSlot<std::vector<float>> after;
    PerSlot<std::vector<float>> resumed;
    reference::StoredState replayed;
  };

  void keep_first_state();
  void plan_step();
  void follow_reported_norm();
  std::span<const float> first_weights(const StepSlice& slice, bool negated);
  std::span<float> kept(Slot slot, const SliceRange& range) const;
  StateView state_before(const StepSlice& slice);
  StateView state_of(const StateReader& state, const SliceRange& range,
                     PerSlot<std::vector<float>>& buffers) const;

  const StateReader& state_;
  reference::Controller controller_;
  std::vector<Workspace> workspaces_;
  PerSlot<FloatArray> previous_;
  std::vector<StepHeader> earlier_;  // the steps that low_memory replays; otherwise empty
  StepHeader header_;
};

}  // namespace optbench::subject
