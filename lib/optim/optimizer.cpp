#include "lib/optim/optimizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "lib/core/errors.h"
#include "lib/core/ieee_mode.h"
#include "lib/core/text.h"
#include "lib/optim/state_access.h"

namespace optbench::optim {
namespace {

// Not std::pow, whose last bit depends on the C library.
double power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result *= base;
    base *= base;
  }
  return result;
}

kernels::AdamCoefficients coefficients_for(const Hyperparameters& h, int64_t step, uint64_t seed) {
  const auto f = [](double value) { return static_cast<float>(value); };
  return {.beta1 = f(h.beta1),
          .one_minus_beta1 = f(1 - h.beta1),
          .beta2 = f(h.beta2),
          .one_minus_beta2 = f(1 - h.beta2),
          .root_correction = f(1 / std::sqrt(1 - power(h.beta2, step))),
          .eps = f(h.eps),
          .step_size = f(h.lr / (1 - power(h.beta1, step))),
          .decay = h.decoupled_weight_decay ? f(h.lr * h.weight_decay) : 0,
          .l2 = f(h.weight_decay),
          .coupled = !h.decoupled_weight_decay,
          .step = static_cast<uint64_t>(step),
          .seed = seed};
}

// A tied weight that is listed twice would be updated twice, by racing threads.
void require_disjoint(const std::vector<Parameter>& parameters) {
  std::vector<std::tuple<uintptr_t, size_t, std::string_view>> extents;
  for (const Parameter& parameter : parameters) {
    const size_t bytes = byte_size(parameter.dtype, element_count(parameter.shape));
    if (bytes > 0)
      extents.emplace_back(reinterpret_cast<uintptr_t>(parameter.data), bytes, parameter.name);
  }
  std::sort(extents.begin(), extents.end());
  for (size_t i = 1; i < extents.size(); ++i) {
    const auto& [start, bytes, name] = extents[i - 1];
    if (start + bytes > std::get<0>(extents[i])) {
      throw InputError(fmt::format("parameters {} and {} share memory; list a tied weight once",
                                   quote(name), quote(std::get<2>(extents[i]))));
    }
  }
}

bool measures_norm(const Options& options) {
  return options.max_grad_norm > 0 || options.skip_non_finite;
}

}  // namespace

Optimizer::Optimizer(std::shared_ptr<backend::Backend> backend, std::vector<Parameter> parameters,
                     std::vector<Hyperparameters> groups, const Options& options)
    : backend_(std::move(backend)),
      parameters_(std::move(parameters)),
      groups_(std::move(groups)),
      options_(options),
      coefficients_(groups_.size()) {
  if (!backend_) throw InputError("the optimizer needs a back end");
  if (std::isnan(options.max_grad_norm) || options.max_grad_norm < 0) {
    throw InputError(
        fmt::format("max_grad_norm must be at least 0, not {}", options.max_grad_norm));
  }
  for (const Hyperparameters& group : groups_) validate(group);
  for (const Parameter& parameter : parameters_) {
    validate(parameter);
    if (parameter.group >= groups_.size()) {
      throw InputError(fmt::format("parameter {} is in group {}, but there are only {}",
                                   quote(parameter.name), parameter.group, groups_.size()));
    }
  }
  require_disjoint(parameters_);
  const IeeeMode ieee;
  state_ = lay_out_state(*backend_, parameters_, options.formats);
  for (const kernels::TensorWork& tensor : state_.tensors) {
    StateAccess(*backend_, tensor).copy_param_to_master();
  }
  plan_ = backend_->plan(state_.tensors, groups_.size());
}

void Optimizer::step(double loss_scale) {
  if (!std::isfinite(loss_scale) || loss_scale <= 0) {
    throw InputError(fmt::format("loss_scale must be finite and above 0, not {}", loss_scale));
  }
  settle();
  const IeeeMode ieee;
  for (size_t group = 0; group < groups_.size(); ++group) {
    validate(groups_[group]);
    coefficients_[group] = coefficients_for(groups_[group], applied_steps_ + 1, options_.seed);
  }
  plan_->launch(coefficients_, {options_.max_grad_norm, loss_scale, measures_norm(options_)});
  unsettled_ = true;
}

void Optimizer::settle() {
  if (!unsettled_) return;
  const kernels::StepOutcome outcome = plan_->wait();
  unsettled_ = false;
  last_step_ = {!outcome.skipped, std::nullopt, outcome.grad_scale};
  if (measures_norm(options_)) last_step_.grad_norm = outcome.grad_norm;
  if (last_step_.applied) ++applied_steps_;
}

StepResult Optimizer::last_step() {
  settle();
  return last_step_;
}

int64_t Optimizer::applied_steps() {
  settle();
  return applied_steps_;
}

bool Optimizer::has_state(size_t parameter, Slot slot) const {
  if (parameter >= parameters_.size()) {
    throw InputError(
        fmt::format("there is no parameter {} among {}", parameter, parameters_.size()));
  }
  return StateAccess(*backend_, state_.tensors[parameter]).has(slot);
}

void Optimizer::require_state(size_t parameter, Slot slot) const {
  if (!has_state(parameter, slot)) {
    throw InputError(
        fmt::format("parameter {} has no {}", quote(parameters_[parameter].name), name_of(slot)));
  }
}

void Optimizer::read_state(size_t parameter, Slot slot, int64_t begin,
                           std::span<float> values) const {
  require_state(parameter, slot);
  const kernels::TensorWork& tensor = state_.tensors[parameter];
  if (begin < 0 || std::ssize(values) > tensor.length - begin) {
    throw InputError(fmt::format("cannot read {} values from element {} of {}, which has {}",
                                 values.size(), begin, quote(parameters_[parameter].name),
                                 tensor.length));
  }
  const IeeeMode ieee;
  StateAccess(*backend_, tensor).read(slot, begin, values);
}

void Optimizer::write_state(size_t parameter, Slot slot, std::span<const float> values) {
  require_state(parameter, slot);
  const kernels::TensorWork& tensor = state_.tensors[parameter];
  if (std::ssize(values) != tensor.length) {
    throw InputError(fmt::format("cannot write {} values to {}, which has {}", values.size(),
                                 quote(parameters_[parameter].name), tensor.length));
  }
  const IeeeMode ieee;
  StateAccess(*backend_, tensor).write(slot, [&](int64_t begin, std::span<float> piece) {
    std::copy_n(values.begin() + begin, piece.size(), piece.begin());
  });
}

}  // namespace optbench::optim
