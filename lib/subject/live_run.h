// Drives a subject through a workload, and hands out its steps.
#pragma once

#include <memory>
#include <vector>

#include "lib/core/host_memory.h"
#include "lib/core/thread_pool.h"
#include "lib/reference/controller.h"
#include "lib/reference/norm.h"
#include "lib/subject/recipe.h"
#include "lib/subject/subject.h"
#include "lib/subject/training_baselines.h"

namespace optbench::subject {

struct Workload {
  const workload::Weights& weights;
  workload::GradientSource& gradients;
  TrainingBaselines* baselines = nullptr;  // of a trained workload
};

// Everything that it is given must outlive it.
class LiveRun final : public StepSource {
 public:
  LiveRun(const RunLayout& layout, Recipe recipe, const Workload& workload, Subject& subject,
          ThreadPool& pool);

  const RunLayout& layout() const override { return layout_; }
  const StepHeader* next() override;
  void sweep(const SliceVisitor& visit, bool last) override;

 private:
  struct Workspace {
    std::vector<float> weights;
    std::vector<float> negated_weights;
    std::vector<float> unnarrowed_grad;
    std::vector<float> grad;
    PerSlot<std::vector<float>> after;
    PerSlot<std::vector<float>> resumed;
    reference::StoredState replayed;
    reference::SumOfSquares unnarrowed_squares;
    reference::SumOfSquares stored_squares;
    int64_t zeros = 0;
  };

  void give_weights();
  void keep_first_state();
  bool is_withheld(int64_t iteration, size_t tensor) const;
  std::span<const float> make_weights(const SliceRange& range, Workspace& space) const;
  std::span<const float> make_negated_weights(const SliceRange& range, Workspace& space) const;
  std::span<const float> make_gradient(const StepHeader& header, const SliceRange& range,
                                       Workspace& space) const;
  void plan_step();
  void feed_gradients(Subject& subject, bool measures);
  TrueNorms collect_norms();
  std::span<float> kept(Slot slot, const SliceRange& range) const;
  StateView state_before(const SliceRange& range, Workspace& space) const;
  StateView state_of(const Subject& subject, const SliceRange& range,
                     PerSlot<std::vector<float>>& buffers) const;

  const RunLayout& layout_;
  Recipe recipe_;
  Workload workload_;
  Subject& subject_;
  std::unique_ptr<Subject> resumed_;
  ThreadPool& pool_;
  reference::Controller controller_;
  std::vector<Workspace> workspaces_;
  PerSlot<FloatArray> previous_;
  std::vector<StepHeader> earlier_;  // under low_memory only
  StepHeader header_;
};

}  // namespace optbench::subject
