#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "generated/rule_names.h"

namespace optbench {

// The rules of cmake/rules.cmake, by their names: Algorithm::adam, Algorithm::sgd and so on.
enum class Algorithm : uint8_t { OPTBENCH_RULES(OPTBENCH_ENUMERATOR) };

// The update rule of one group of tensors, and its settings. A rule reads lr, weight_decay,
// maximize and the fields that its spec lists (rule_spec.h), and ignores the rest.
struct Hyperparameters {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
  bool decoupled_weight_decay = true;  // AdamW. If false, the decay joins the gradient.
  Algorithm algorithm = Algorithm::adam;
  bool amsgrad = false;
  bool bias_correction = true;
  bool maximize = false;
  double momentum = 0.9;
  double dampening = 0;
  bool nesterov = false;
  std::array<double, 12> others = {};  // the rule's fields that have no member above, in order

  // The value of one of the rule's fields, by the name in its spec.
  double operator[](std::string_view field) const;
  void set(std::string_view field, double value);
  // The same for a field whose value is one of several words. `choose` throws InputError.
  const std::string& choice(std::string_view field) const;
  void choose(std::string_view field, const std::string& word);
  bool operator==(const Hyperparameters&) const = default;
};

// Throws InputError, naming the field and its range.
void validate(const Hyperparameters& values);

// Settings that some tensors share. A step uses lr * lr_mult and weight_decay * wd_mult, after a
// schedule, if there is one, has replaced lr (its peak) and weight_decay.
struct ParamGroup {
  Hyperparameters values;
  double min_lr = 0;
  double lr_mult = 1;
  double wd_mult = 1;

  bool operator==(const ParamGroup&) const = default;
};

void validate(const ParamGroup& group);

}  // namespace optbench
