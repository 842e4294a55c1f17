// A trace's gradients as a workload.
#pragma once

#include <memory>

#include "lib/subject/trace.h"
#include "lib/workload/gradient_source.h"
#include "lib/workload/model.h"

namespace optbench::subject {

// It takes the steps that were applied, up to the trace's first gap, and of each tensor the
// elements that all of those hold. Each distinct shard is a tensor.
class Replay {
 public:
  // Throws InputError.
  explicit Replay(const std::filesystem::path& folder);

  // With the weights that its first step began from.
  const std::shared_ptr<const workload::Model>& model() const { return model_; }
  // Those of the first group, with the largest lr and decay of any.
  const Hyperparameters& settings() const { return settings_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  // `asked` is 0 for all. Throws InputError if they would have to be repeated, or to span a gap.
  int64_t steps(int64_t asked) const;
  // As the optimizer took them: unscaled and clipped. It must not outlive this.
  std::unique_ptr<workload::GradientSource> gradients() const;

 private:
  class Gradients;
  class PartReader;
  struct Tensor {
    std::string name;
    int rank;
    std::shared_ptr<const Extent> extent;
  };

  void find_steps();
  void find_tensors();
  void make_model();

  Trace trace_;
  std::vector<int64_t> iterations_;
  std::optional<std::pair<int64_t, int64_t>> gap_;  // the iterations on either side
  std::vector<Tensor> tensors_;
  std::map<std::string, int64_t> lengths_;  // of each logical tensor that any step has
  std::shared_ptr<const workload::Model> model_;
  Hyperparameters settings_;
  std::vector<std::string> warnings_;
};

}  // namespace optbench::subject
