#pragma once

namespace optbench {

// The values in force for one group of tensors.
struct Hyperparameters {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
  bool decoupled_weight_decay = true;  // AdamW; false adds weight_decay * p to the gradient

  bool operator==(const Hyperparameters&) const = default;
};

// Throws InputError, naming the field and its range.
void validate(const Hyperparameters& values);

}  // namespace optbench
