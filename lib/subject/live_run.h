// Drives a subject through a workload, and hands out its steps.
#pragma once

#include <vector>

#include "lib/core/host_memory.h"
#include "lib/core/thread_pool.h"
#include "lib/reference/norm.h"
#include "lib/subject/subject.h"
#include "lib/workload/gradients.h"
#include "lib/workload/weights.h"

namespace optbench::subject {

struct Recipe {
  std::vector<Hyperparameters> groups;
  double max_norm = 0;
  // Keep no copy of the state: make each slice's `before` by running the reference from the start.
  // Time grows with the square of the steps, and no state may have a per-tensor scale.
  bool low_memory = false;
};

// Everything that it is given must outlive it.
class LiveRun final : public StepSource {
 public:
  LiveRun(const RunLayout& layout, Recipe recipe, const workload::Weights& weights,
          const workload::Gradients& gradients, Subject& subject, ThreadPool& pool);

  const RunLayout& layout() const override { return layout_; }
  const StepHeader* next() override;
  void sweep(const SliceVisitor& visit, bool last) override;

 private:
  struct Workspace {
    std::vector<float> weights;
    std::vector<float> unnarrowed_grad;
    std::vector<float> grad;
    PerSlot<std::vector<float>> after;
    reference::StoredState replayed;
    reference::SumOfSquares unnarrowed_squares;
    reference::SumOfSquares stored_squares;
  };

  std::span<const float> make_weights(const SliceRange& range, Workspace& space) const;
  std::span<const float> make_gradient(int64_t iteration, const SliceRange& range,
                                       Workspace& space) const;
  TrueNorms feed_gradients(int64_t iteration);
  std::span<float> kept(Slot slot, const SliceRange& range) const;
  StateView state_before(const SliceRange& range, Workspace& space) const;

  const RunLayout& layout_;
  Recipe recipe_;
  const workload::Weights& weights_;
  const workload::Gradients& gradients_;
  Subject& subject_;
  ThreadPool& pool_;
  std::vector<Workspace> workspaces_;
  PerSlot<FloatArray> previous_;
  std::vector<StepHeader> earlier_;  // under low_memory only
  StepHeader header_;
  int64_t applied_ = 0;
};

}  // namespace optbench::subject
