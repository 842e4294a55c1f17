// A fused, multi-tensor optimizer: Adam and SGD, with groups, schedules, loss scaling and
// global-norm clipping. docs/formats.md gives the arithmetic.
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

// Bad arguments are InputErrors, and change nothing. Only read_state may be called from several
// threads at once. Calls whose answer depends on the last step wait for it.
class Optimizer {
 public:
  // Masters start as copies of the parameters, and moments as zeros. Names must be unique.
  Optimizer(std::shared_ptr<backend::Backend> backend, const std::vector<Parameter>& parameters,
            std::vector<ParamGroup> groups, const Options& options = {});
  Optimizer(Optimizer&& other) noexcept;
  Optimizer& operator=(Optimizer&& other) noexcept;
  ~Optimizer();

  // Steps the members as one, under one norm, loss scale and schedule. Its parameters, groups and
  // state are theirs, end to end, and not copies. It stays valid after they are destroyed.
  static Optimizer chain(const std::vector<const Optimizer*>& members, const StepOptions& options);

  // Runs the closure, if there is one, and updates each parameter that has a gradient.
  StepResult step(const Closure& closure = nullptr);
  // The same, but on a GPU it only queues the work; last_step() then has the result. It first waits
  // for the step before, whose outcome decides the counts. Both throw InputError, and change
  // nothing, while the stream is being captured into a CUDA graph.
  void queue_step(const Closure& closure = nullptr);
  StepResult last_step() const;

  // Detaches every gradient until set_gradient gives it one again, or else fills them with zeros.
  void zero_grad(bool set_to_none = true);
  void set_gradient(size_t parameter, void* grad);

  // What the next step's gradients must carry.
  double loss_scale() const;
  int64_t applied_steps() const;
  int64_t steps_of(size_t parameter) const;

  size_t parameter_count() const;
  const Parameter& parameter(size_t index) const;
  size_t index_of(std::string_view name) const;
  // Changes through these pointers take effect at the next step.
  std::span<ParamGroup* const> param_groups() const;
  size_t group_of(size_t parameter) const;
  // What the next step will use, after the schedule and the multipliers.
  Hyperparameters values_in_force(size_t group) const;
  size_t state_bytes() const;

  bool has_state(size_t parameter, Slot slot) const;
  // Elements from `begin` on, decoded and unscaled, into host memory.
  void read_state(size_t parameter, Slot slot, int64_t begin, std::span<float> values) const;
  // The whole tensor, unscaled, from host memory; rounded to nearest under fresh scales. Writing
  // the master also casts it to the parameter, and writing the parameter resets the master.
  void write_state(size_t parameter, Slot slot, std::span<const float> values);

  // After the model's weights were changed from outside: resets the masters to them.
  void reload_model_params();
  // The next update starts from these weights instead. The model stays as it is until then.
  void reload_model_params(const ModelStateDict& model);

  // Both hold all state, with codes and scales as they are stored, and saving changes nothing. They
  // hold each parameter that has a master, and loading restores it; the others are the model's own.
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);
  // Atomic and checksummed. A file that is damaged, or does not fit, is refused by name.
  void save_parameter_state(const std::filesystem::path& path) const;
  void load_parameter_state(const std::filesystem::path& path);

 private:
  friend class DistributedOptimizer;

  explicit Optimizer(std::unique_ptr<Engine> engine);

  Engine& settled() const;

  std::unique_ptr<Engine> engine_;
};

}  // namespace optbench::optim
