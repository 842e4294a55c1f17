// The gradients that a step should have been taken with, slice by slice, and their exact norms.
#pragma once

#include "lib/reference/norm.h"
#include "lib/step/step.h"
#include "lib/subject/run_settings.h"
#include "lib/workload/gradient_tree.h"

namespace optbench::subject {

// Reads the gradient that the subject itself reduced, in a tensor's piece.
using GradientReader = std::function<void(size_t tensor, int64_t begin, std::span<float> values)>;

// The gradients are generated again for each use. That costs no memory, and the subject cannot have
// changed them.
class StepGradients {
 public:
  StepGradients(const RunLayout& layout, const RunSettings& recipe,
                const workload::GradientSource& source, GradientReader read_reduced = nullptr);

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
    std::vector<float> zeros = {};
    std::vector<float> reduced = {};
    std::vector<float> unscaled = {};
    Sums sums = {};
  };

  const RunLayout& layout_;
  const RunSettings& recipe_;
  GradientReader read_reduced_;
  std::vector<Workspace> workspaces_;
};

}  // namespace optbench::subject
