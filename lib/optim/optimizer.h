// A fused, multi-tensor optimizer: each rule that has a kernel, with groups, schedules, loss
// scaling and global-norm clipping. docs/reference/formats.md gives the arithmetic.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "lib/backend/backend.h"
#include "lib/optim/options.h"
#include "lib/optim/parameter.h"
#include "lib/optim/state_dict.h"

namespace optbench::optim {

class Engine;

// Bad arguments throw InputError and change nothing. Only read_state may be called from several
// threads at once. A call whose answer depends on the last step waits for that step.
class Optimizer {
 public:
  // Masters start as copies of the parameters, and moments as zeros. Names must be unique.
  Optimizer(std::shared_ptr<backend::Backend> backend, const std::vector<Parameter>& parameters,
            std::vector<ParamGroup> groups, const Options& options = {});
  Optimizer(Optimizer&& other) noexcept;
  Optimizer& operator=(Optimizer&& other) noexcept;
  ~Optimizer();

  // Returns an optimizer that steps `members` under one norm, loss scale and schedule. It shares
  // their parameters, groups and state, in order, and stays valid after they are destroyed.
  static Optimizer chain(const std::vector<const Optimizer*>& members, const StepOptions& options);

  // Runs the closure, if there is one, and updates each parameter that has a gradient.
  StepResult step(const Closure& closure = nullptr);
  // Like step, but on a GPU it only queues the work, and last_step() gives the result. It first
  // waits for the previous step, whose outcome decides the step counts; a staged rule such as Muon
  // also waits for this step's norm. step and queue_step throw
  // InputError, and change nothing, while the stream is being captured into a CUDA graph.
  void queue_step(const Closure& closure = nullptr);
  StepResult last_step() const;

  // Detaches every gradient until set_gradient is called, or without set_to_none fills it with 0.
  void zero_grad(bool set_to_none = true);
  void set_gradient(size_t parameter, void* grad);

  // The factor by which the next step's gradients must be scaled.
  double loss_scale() const;
  int64_t applied_steps() const;
  int64_t steps_of(size_t parameter) const;

  size_t parameter_count() const;
  const Parameter& parameter(size_t index) const;
  size_t index_of(std::string_view name) const;
  // Changes through these pointers take effect at the next step.
  std::span<ParamGroup* const> param_groups() const;
  size_t group_of(size_t parameter) const;
  // The settings that the next step will use, after the schedule and the multipliers.
  Hyperparameters values_in_force(size_t group) const;
  size_t state_bytes() const;

  bool has_state(size_t parameter, Slot slot) const;
  // Reads a slot's elements from `begin` on, decoded and unscaled, into host memory.
  void read_state(size_t parameter, Slot slot, int64_t begin, std::span<float> values) const;
  // Writes a whole slot from unscaled host values, rounding to nearest under fresh scales. Writing
  // the master also casts it to the parameter, and writing the parameter resets the master.
  void write_state(size_t parameter, Slot slot, std::span<const float> values);

  // Resets the masters to the parameters, after the caller has changed those.
  void reload_model_params();
  // Makes the next update start from `model`'s weights. The parameters are unchanged until then.
  void reload_model_params(const ModelStateDict& model);

  // A state dict or file holds all state, with codes and scales as stored; saving changes nothing.
  // Parameters that have a master are saved and restored too. The caller must save the others.
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);
  // The file is written atomically, with a checksum. Loading refuses a damaged or mismatched one.
  void save_parameter_state(const std::filesystem::path& path) const;
  void load_parameter_state(const std::filesystem::path& path);

 private:
  friend class DistributedOptimizer;

  explicit Optimizer(std::unique_ptr<Engine> engine);

  Engine& settled() const;

  std::unique_ptr<Engine> engine_;
};

}  // namespace optbench::optim
