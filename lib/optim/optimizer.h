// Multi-tensor Adam and AdamW with global-norm clipping. docs/formats.md gives the arithmetic.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "lib/backend/backend.h"
#include "lib/core/hyperparameters.h"
#include "lib/core/precision.h"
#include "lib/optim/parameter.h"
#include "lib/optim/state_layout.h"

namespace optbench::optim {

struct Options {
  StateFormats formats;
  double max_grad_norm = 0;  // 0: no clipping
  // Skip a step whose gradient norm is not finite. Clipping always does. With neither, the norm is
  // not computed, which saves a pass over the gradients.
  bool skip_non_finite = true;
  uint64_t seed = 0;  // of stochastic rounding
};

struct StepResult {
  bool applied = false;
  std::optional<float> grad_norm;  // before clipping, with the loss scale divided out
  float grad_scale = 1;            // what each gradient was multiplied by
};

// Bad arguments are InputErrors, and change nothing. Only read_state may be called from several
// threads at once.
class Optimizer {
 public:
  // Masters start as copies of the parameters, and moments as zeros.
  Optimizer(std::shared_ptr<backend::Backend> backend, std::vector<Parameter> parameters,
            std::vector<Hyperparameters> groups, const Options& options = {});

  // Starts one update from gradients that carry `loss_scale`. On a GPU it only queues the work,
  // after waiting for the step before, whose outcome decides this one's count.
  void step(double loss_scale = 1);
  // These two wait for the last step.
  StepResult last_step();
  int64_t applied_steps();

  const std::vector<Parameter>& parameters() const { return parameters_; }
  // Changes take effect at the next step.
  std::span<Hyperparameters> groups() { return groups_; }
  size_t state_bytes() const { return state_.bytes; }

  // Only the master can be missing.
  bool has_state(size_t parameter, Slot slot) const;
  // Elements from `begin` on, decoded and unscaled, into host memory.
  void read_state(size_t parameter, Slot slot, int64_t begin, std::span<float> values) const;
  // The whole tensor, unscaled, from host memory; rounded to nearest under fresh scales. Writing
  // the master also casts it to the parameter, and writing the parameter resets the master.
  void write_state(size_t parameter, Slot slot, std::span<const float> values);

 private:
  void require_state(size_t parameter, Slot slot) const;
  void settle();

  std::shared_ptr<backend::Backend> backend_;
  std::vector<Parameter> parameters_;
  std::vector<Hyperparameters> groups_;
  Options options_;
  StateLayout state_;
  std::unique_ptr<backend::StepPlan> plan_;
  std::vector<kernels::AdamCoefficients> coefficients_;
  int64_t applied_steps_ = 0;
  bool unsettled_ = false;
  StepResult last_step_;
};

}  // namespace optbench::optim
