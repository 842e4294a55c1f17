// The library's AdamW behind a C interface, so that the study trains a PyTorch model with the very
// kernels that `optbench run` judges. flat_adam.py loads it. All tensors lie end to end in one
// array.
#include <fmt/format.h>

#include <cstdio>
#include <memory>
#include <sstream>

#include "lib/backend/cpu_backend.h"
#include "lib/core/errors.h"
#include "lib/optim/optimizer.h"
#include "lib/suite/axes/axis.h"

namespace optbench {

struct FlatAdam {
  std::vector<std::vector<std::byte>> weights;  // of each tensor, in the parameters' dtype
  std::vector<size_t> lengths;
  std::unique_ptr<optim::Optimizer> optimizer;
};

namespace {

// `flags` are format flags of `optbench run`, each followed by its value.
Precision precision_of(const char* flags) {
  suite::CaseConfig config;
  std::istringstream words(flags);
  for (std::string flag, value; words >> flag >> value;) {
    const suite::Axis* axis = suite::find_axis(flag.substr(2));
    if (axis == nullptr || axis->section != "Formats")
      throw InputError(fmt::format("{} is no format flag", flag));
    for (const std::string& name : axis->targets()) {
      const suite::Domain& domain = suite::find_axis(name)->domain;
      domain.apply(config, domain.canonical(value));
    }
  }
  return config.precision;
}

// Calls visit(tensor, part) for each tensor's part of a flat array.
template <class Value, class Visit>
void for_each_tensor(const FlatAdam& adam, Value* flat, const Visit& visit) {
  for (size_t tensor = 0; tensor < adam.lengths.size(); ++tensor) {
    visit(tensor, std::span(flat, adam.lengths[tensor]));
    flat += adam.lengths[tensor];
  }
}

Slot weight_slot(const FlatAdam& adam, size_t tensor) {
  return adam.optimizer->has_state(tensor, Slot::master) ? Slot::master : Slot::param;
}

}  // namespace

// Each tensor is a group of its own, with its own decay. `grads` must outlive the optimizer.
// After an error, it prints the cause and returns null.
extern "C" FlatAdam* flat_adam_create(const char* flags, double beta2, uint64_t seed,
                                      size_t tensors, const int64_t* lengths, const double* decays,
                                      const float* weights, float* grads) try {
  const Precision precision = precision_of(flags);
  if (precision.grad != DType::fp32) throw InputError("the study's gradients are fp32");
  auto adam = std::make_unique<FlatAdam>();
  adam->lengths.assign(lengths, lengths + tensors);
  adam->weights.resize(tensors);
  std::vector<optim::Parameter> parameters;
  std::vector<ParamGroup> groups;
  for_each_tensor(*adam, grads, [&](size_t tensor, std::span<float> grad) {
    adam->weights[tensor].resize(byte_size(precision.param, lengths[tensor]));
    parameters.push_back({std::to_string(tensor), Shape{lengths[tensor]}, precision.param,
                          adam->weights[tensor].data(), DType::fp32, grad.data(), tensor});
    groups.push_back({.values = {.beta2 = beta2, .weight_decay = decays[tensor]}});
  });
  adam->optimizer = std::make_unique<optim::Optimizer>(
      backend::make_cpu_backend({.threads = 1, .isa = ""}), parameters, groups,
      optim::Options{.formats = precision.state, .seed = seed});
  for_each_tensor(*adam, weights, [&](size_t tensor, std::span<const float> values) {
    adam->optimizer->write_state(tensor, weight_slot(*adam, tensor), values);
  });
  return adam.release();
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return nullptr;
}

extern "C" void flat_adam_step(FlatAdam* adam, double lr) {
  for (ParamGroup* group : adam->optimizer->param_groups()) group->values.lr = lr;
  adam->optimizer->step();
}

// Reads the weights that a model computes with, or else those that the drift check compares.
extern "C" void flat_adam_read(const FlatAdam* adam, bool for_model, float* weights) {
  for_each_tensor(*adam, weights, [&](size_t tensor, std::span<float> values) {
    const Slot slot = for_model ? Slot::param : weight_slot(*adam, tensor);
    adam->optimizer->read_state(tensor, slot, 0, values);
  });
}

extern "C" void flat_adam_destroy(FlatAdam* adam) { std::default_delete<FlatAdam>()(adam); }

}  // namespace optbench
