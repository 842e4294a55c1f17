// The gradients that a step should have been taken with, slice by slice, and their exact norms.
#pragma once

#include "lib/reference/norm.h"
#include "lib/step/slice_values.h"
#include "lib/subject/run_settings.h"
#include "lib/workload/gradient_tree.h"

namespace optbench::subject {

// Reads the gradient that the subject itself reduced, in a tensor's piece.
using GradientReader = std::function<void(size_t tensor, int64_t begin, std::span<float> values)>;

// A step's gradients are made once if the layout has room for a copy, and otherwise again for each
// use. They are never read back from the subject, which may have changed its own.
class StepGradients {
 public:
  StepGradients(const RunLayout& layout, const RunSettings& recipe,
                const workload::GradientSource& source, GradientReader read_reduced = nullptr);

  // The host memory that the copy takes for each element.
  static int kept_bytes(const RunSettings& recipe, const Storage& storage);

  // Sets the gradients of a slice that has its range and thread. They last until that thread's next
  // call. Where the layout has a summation depth, the subject's own stand in for the tree's.
  void make(const StepHeader& header, StepSlice& slice);
  // Adds the slice's gradients to the sums behind collect_norms.
  void count(const StepSlice& slice);
  // The norms of the slices counted since the last call, on all ranks.
  TrueNorms collect_norms(const StepHeader& header);

 private:
  struct Sums {
    reference::SumOfSquares unnarrowed;
    reference::SumOfSquares stored;
    int64_t zeros = 0;

    void add(const Sums& other);
  };
  struct Workspace {
    workload::GradientTree tree;
    FloatBuffer zeros = {};
    FloatBuffer reduced = {};
    FloatBuffer unscaled = {};
    Sums sums = {};
  };

  void make_from_source(const StepHeader& header, StepSlice& slice);

  const RunLayout& layout_;
  const RunSettings& recipe_;
  GradientReader read_reduced_;
  std::vector<Workspace> workspaces_;
  // For each slice, the iteration whose gradients are kept. Empty if the run keeps none.
  std::vector<int64_t> kept_iterations_;
  SliceValues kept_unnarrowed_;
  SliceValues kept_stored_;  // only for narrowed gradients
};

}  // namespace optbench::subject
