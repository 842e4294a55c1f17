#include "lib/optim/optimizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "lib/core/errors.h"
#include "lib/core/host/ieee_mode.h"
#include "lib/core/text.h"
#include "lib/optim/engine.h"
#include "lib/optim/saved_state.h"
#include "lib/optim/state_access.h"

namespace optbench::optim {
namespace {

ManagedTensor& tensor_with(const Engine& engine, size_t parameter, Slot slot) {
  ManagedTensor& tensor = engine.tensor_at(parameter);
  if (!tensor.storage.has(slot))
    throw InputError(
        fmt::format("parameter {} has no {}", quote(tensor.parameter.name), name_of(slot)));
  return tensor;
}

}  // namespace

Optimizer::Optimizer(std::shared_ptr<backend::Backend> backend,
                     const std::vector<Parameter>& parameters, std::vector<ParamGroup> groups,
                     const Options& options)
    : Optimizer(std::make_unique<Engine>(
          std::vector{make_member(std::move(backend), parameters, std::move(groups), options)},
          options.step)) {}

Optimizer::Optimizer(std::unique_ptr<Engine> engine) : engine_(std::move(engine)) {}
Optimizer::Optimizer(Optimizer&& other) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&& other) noexcept = default;
Optimizer::~Optimizer() = default;

Optimizer Optimizer::chain(const std::vector<const Optimizer*>& members,
                           const StepOptions& options) {
  std::vector<std::shared_ptr<Member>> shared;
  for (const Optimizer* member : members) {
    if (member == nullptr) throw InputError("a member of the chain is null");
    shared.insert(shared.end(), member->engine_->members.begin(), member->engine_->members.end());
  }
  return Optimizer(std::make_unique<Engine>(std::move(shared), options));
}

Engine& Optimizer::settled() const {
  engine_->settle();
  return *engine_;
}

StepResult Optimizer::step(const Closure& closure) {
  queue_step(closure);
  return last_step();
}

void Optimizer::queue_step(const Closure& closure) {
  std::optional<double> loss;
  if (closure) {
    engine_->backend().refuse_graph_capture();
    const backend::ProfilerRange range(engine_->backend(), "optbench closure");
    loss = closure(loss_scale());
  }
  const backend::ProfilerRange range(engine_->backend(), "optbench step");
  engine_->launch(loss);
}

StepResult Optimizer::last_step() const { return settled().last_step; }

void Optimizer::zero_grad(bool set_to_none) {
  // Gradients that lie end to end, as in a trainer's flat buffer, are cleared at once.
  std::byte* start = nullptr;
  size_t bytes = 0;
  for (ManagedTensor* tensor : engine_->tensors) {
    Parameter& parameter = tensor->parameter;
    if (set_to_none) parameter.grad = nullptr;
    if (parameter.grad == nullptr) continue;
    if (parameter.grad != start + bytes) {
      engine_->backend().clear(start, std::exchange(bytes, 0));
      start = static_cast<std::byte*>(parameter.grad);
    }
    bytes += byte_size(parameter.grad_dtype, tensor->work.length);
  }
  if (bytes > 0) engine_->backend().clear(start, bytes);
}

void Optimizer::set_gradient(size_t parameter, void* grad) {
  engine_->set_gradient(parameter, grad);
}

// A constant scale needs no wait, so that the host can stay ahead of the GPU.
double Optimizer::loss_scale() const {
  return (engine_->options.loss_scaling.dynamic ? settled() : *engine_).scaler.scale;
}

int64_t Optimizer::applied_steps() const { return settled().applied_steps; }
int64_t Optimizer::steps_of(size_t parameter) const { return settled().tensor_at(parameter).steps; }
size_t Optimizer::parameter_count() const { return engine_->tensors.size(); }
const Parameter& Optimizer::parameter(size_t index) const {
  return engine_->tensor_at(index).parameter;
}
std::span<ParamGroup* const> Optimizer::param_groups() const { return engine_->groups; }

size_t Optimizer::index_of(std::string_view name) const {
  for (size_t index = 0; index < parameter_count(); ++index) {
    if (parameter(index).name == name) return index;
  }
  throw InputError(fmt::format("there is no parameter {}", quote(name)));
}

size_t Optimizer::group_of(size_t parameter) const {
  engine_->tensor_at(parameter);
  return engine_->group_of[parameter];
}

Hyperparameters Optimizer::values_in_force(size_t group) const {
  if (group >= engine_->groups.size())
    throw InputError(fmt::format("there is no group {} among {}", group, engine_->groups.size()));
  const IeeeMode ieee;
  return settled().in_force(*engine_->groups[group]);
}

size_t Optimizer::state_bytes() const {
  size_t bytes = 0;
  for (const std::shared_ptr<Member>& member : engine_->members) bytes += member->state.bytes;
  return bytes;
}

bool Optimizer::has_state(size_t parameter, Slot slot) const {
  return engine_->tensor_at(parameter).storage.has(slot);
}

void Optimizer::read_state(size_t parameter, Slot slot, int64_t begin,
                           std::span<float> values) const {
  const ManagedTensor& tensor = tensor_with(*engine_, parameter, slot);
  if (begin < 0 || std::ssize(values) > tensor.work.length - begin) {
    throw InputError(fmt::format("cannot read {} values from element {} of {}, which has {}",
                                 values.size(), begin, quote(tensor.parameter.name),
                                 tensor.work.length));
  }
  const IeeeMode ieee;
  if (slot == Slot::master && !tensor.pending_weights.empty()) {
    source_of(tensor.pending_weights)(begin, values);
  } else {
    StateAccess(engine_->backend(), tensor).read(slot, begin, values);
  }
}

void Optimizer::write_state(size_t parameter, Slot slot, std::span<const float> values) {
  ManagedTensor& tensor = tensor_with(*engine_, parameter, slot);
  if (std::ssize(values) != tensor.work.length) {
    throw InputError(fmt::format("cannot write {} values to {}, which has {}", values.size(),
                                 quote(tensor.parameter.name), tensor.work.length));
  }
  const IeeeMode ieee;
  StateAccess(engine_->backend(), tensor).write(slot, source_of(values));
  if (is_weight(slot)) tensor.pending_weights = std::vector<float>();
}

void Optimizer::reload_model_params() {
  const IeeeMode ieee;
  for (ManagedTensor* tensor : engine_->tensors) {
    StateAccess(engine_->backend(), *tensor).adopt_param();
    tensor->pending_weights = std::vector<float>();
  }
}

StateDict Optimizer::state_dict() const {
  engine_->require_saveable();
  StateDict state{progress_of(settled()), {}};
  const SavedArrays arrays = arrays_to_save(*engine_);
  for (const auto& [name, header] : arrays.headers) {
    state.arrays[name] = {header.dtype, header.shape, std::vector<std::byte>(header.bytes)};
    arrays.read(name, 0, state.arrays[name].bytes);
  }
  return state;
}

void Optimizer::load_state_dict(const StateDict& state) {
  SavedArrays arrays{{}, [&](const std::string& name, size_t offset, std::span<std::byte> into) {
                       std::copy_n(state.arrays.at(name).bytes.data() + offset, into.size(),
                                   into.begin());
                     }};
  for (const auto& [name, array] : state.arrays)
    arrays.headers[name] = {array.dtype, array.shape, 0, array.bytes.size()};
  try {
    restore(settled(), state.progress, arrays);
  } catch (const InputError& error) {
    throw InputError(fmt::format("cannot load the state dict: {}", error.what()));
  }
}

}  // namespace optbench::optim
