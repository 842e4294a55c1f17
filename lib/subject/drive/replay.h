// A trace's gradients as a workload.
#pragma once

#include <memory>

#include "lib/step/trace/trace.h"
#include "lib/workload/gradient_source.h"
#include "lib/workload/model.h"

namespace optbench::subject {

// Folds a group into `settings`, which has for each rule the values that are hardest on a format.
// The first is a rule that takes matrices, if there is one, and has the largest lr and decay.
void take_hardest_settings(const Hyperparameters& group, std::vector<Hyperparameters>& settings);

// A replay takes the recorded steps that were applied, and of each tensor the elements that all of
// those steps hold. Each distinct shard becomes a tensor of its own.
class Replay {
 public:
  // One of model()'s tensors, by its name in the trace.
  struct Tensor {
    std::string name;
    int rank;
    std::shared_ptr<const Extent> extent;
  };

  // Elements of one of model()'s tensors.
  struct Stretch {
    size_t tensor = 0;
    int64_t first = 0;
    int64_t length = 0;
  };

  // Throws InputError.
  explicit Replay(const std::filesystem::path& folder);

  const Trace& trace() const { return trace_; }
  const std::vector<Tensor>& tensors() const { return tensors_; }
  // The recorded tensors, with the weights that the first step began from.
  const std::shared_ptr<const workload::Model>& model() const { return model_; }
  // Each recorded rule, with the values of any group that are hardest on a format. The first is a
  // rule that takes matrices, if there is one, and otherwise the first group's.
  const std::vector<Hyperparameters>& settings() const { return settings_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  // The recorded steps that it takes, and how many of them come before the first gap.
  int64_t steps() const { return std::ssize(iterations_); }
  int64_t unbroken_steps() const { return unbroken_steps_; }
  int64_t iteration_of(size_t step) const { return iterations_.at(step); }
  // Whether the recorder left out elements of some tensor.
  bool is_sampled() const { return is_sampled_; }
  // Whether a hidden matrix is only a sample or a shard, and so is replayed as one row.
  bool has_cut_matrix() const;

  // The gradients as the optimizer took them, unscaled and clipped: each recorded step in turn, and
  // then steps that are drawn at random from those. The source must not outlive this replay.
  std::unique_ptr<workload::GradientSource> gradients(uint64_t seed) const;

  // Those gradients for some stretches, in the recorded step at that position from 0. A stretch
  // whose tensor had no gradient is empty.
  std::vector<std::vector<float>> read(size_t step, std::span<const Stretch> stretches) const;

  // A replay that is cheap to resample. It has every tensor, and about `elements` elements in all.
  Replay thinned(int64_t elements) const;

 private:
  class Gradients;

  // For each tensor, its gradient in one step; empty if it had none.
  using StepValues = std::vector<std::vector<float>>;

  void find_steps();
  void drop_smaller_samples(int64_t first_elements);
  void find_tensors();
  void make_model();
  void note_coverage();
  StepValues read_step(size_t step) const;
  std::vector<int64_t> largest_gradients() const;

  Trace trace_;
  std::vector<int64_t> iterations_;
  int64_t unbroken_steps_ = 0;
  bool is_sampled_ = false;
  std::vector<StepValues> kept_steps_;  // every step, or none if they are read from their files
  std::vector<Tensor> tensors_;
  std::map<std::string, int64_t> lengths_;  // of each logical tensor that any step has
  std::shared_ptr<const workload::Model> model_;
  std::vector<Hyperparameters> settings_;
  std::vector<std::string> warnings_;
};

}  // namespace optbench::subject
