// What an Optimizer is made of: members, which own state and can be shared with a chain, and an
// engine that steps a list of them as one.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "lib/optim/loss_scaler.h"
#include "lib/optim/options.h"
#include "lib/optim/staged_rule.h"
#include "lib/optim/state_layout.h"

namespace optbench::optim {

class Engine;

struct Member {
  std::shared_ptr<backend::Backend> backend;
  std::vector<ParamGroup> groups;
  std::vector<ParamGroup> groups_as_built;  // the groups at construction, which fixed the slots
  StateLayout state;
  std::map<Algorithm, std::unique_ptr<StagedRule>> staged_rules;  // each owns its scratch memory
  uint64_t seed = 0;
  Engine* stepping = nullptr;  // the engine whose step on this member is not yet settled, if any
  // Identifies the engine that last stepped this member, if that engine has a schedule or a dynamic
  // loss scale. Only that engine may then save, since it holds their state.
  std::shared_ptr<const int> progress_owner;
};

std::shared_ptr<Member> make_member(std::shared_ptr<backend::Backend> backend,
                                    const std::vector<Parameter>& parameters,
                                    std::vector<ParamGroup> groups, const Options& options,
                                    const std::vector<PieceOfTensor>& pieces = {});

class Engine {
 public:
  Engine(std::vector<std::shared_ptr<Member>> all_members, StepOptions step_options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  backend::Backend& backend() const { return *members.front()->backend; }
  // Both throw InputError for an index past the end, and set_gradient for a misaligned pointer.
  ManagedTensor& tensor_at(size_t index) const;
  void set_gradient(size_t index, void* grad) const;
  Hyperparameters in_force(const ParamGroup& group) const;
  void launch(std::optional<double> loss);
  // Waits for any step in flight on a member, and updates the counts and loss scale by its outcome.
  void settle();
  // Throws InputError if a checkpoint saved now could not be loaded, or would not resume exactly.
  void require_saveable() const;

  // `tensors` and `groups` list those of all members, in order.
  std::vector<std::shared_ptr<Member>> members;
  std::vector<ManagedTensor*> tensors;
  std::vector<ParamGroup*> groups;
  std::vector<size_t> group_of;  // each tensor's index into `groups`
  StepOptions options;
  ScalerState scaler;
  int64_t applied_steps = 0;
  StepResult last_step;
  // Set by DistributedOptimizer: fills in the request's sum of squares and zeros over all ranks.
  std::function<void(backend::StepPlan&, std::span<const kernels::TensorInput>,
                     kernels::NormRequest&)>
      measure_over_ranks;
  TpPeers tp_peers;  // also set by DistributedOptimizer

 private:
  struct GroupStep {
    Hyperparameters in_force;
    uint64_t seed = 0;
    // The t and the index into rules_ of the group's previous tensor, which most tensors can reuse.
    int64_t step = 0;
    uint32_t rule = 0;
  };

  // A staged rule of one member, and its tensors by their indices into `tensors`.
  struct Stage {
    StagedRule* rule;
    std::vector<size_t> tensors;
  };

  void plan_stages(const std::vector<kernels::TensorWork>& work);
  void measure_alone(kernels::NormRequest& norm) const;
  void run_stages(float grad_scale) const;
  bool measures_norm() const;
  void prepare_groups();
  // Returns whether any tensor has pending weights.
  bool prepare_inputs();
  void launch_with_pending_weights();
  void launch_plan();
  void book_outcome();

  std::shared_ptr<const int> identity_ = std::make_shared<int>();
  std::unique_ptr<backend::StepPlan> plan_;
  std::vector<Stage> stages_;
  std::unique_ptr<backend::StepPlan> passes_;  // two for each tensor of the stages, in their order
  std::vector<GroupStep> group_steps_;
  std::vector<kernels::TensorInput> inputs_;
  std::vector<kernels::Coefficients> rules_;
};

}  // namespace optbench::optim
