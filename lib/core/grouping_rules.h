// Which tensors are decayed, and which get a learning rate of their own.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lib/core/name_pattern.h"
#include "lib/core/shape.h"

namespace optbench {

enum class DecayPolicy : uint8_t {
  megatron,  // decay all but names that end in ".bias" and one-dimensional tensors
  all,
  matrices,  // decay tensors of two or more dimensions
  names,     // decay all but those whose name contains one of no_decay_names
};

struct LrOverride {
  NamePattern pattern;
  double lr;
};

using TensorCondition = std::function<bool(const std::string& name, const Shape& shape)>;

struct GroupingRules {
  DecayPolicy decay_policy = DecayPolicy::megatron;
  std::vector<std::string> no_decay_names = {"bias", "layer_norm.weight", "layernorm.weight",
                                             "norm.weight", "ln_f.weight"};
  TensorCondition no_weight_decay_cond = nullptr;  // if set, replaces decay_policy
  TensorCondition scale_lr_cond = nullptr;         // picks the tensors that lr_mult applies to
  double lr_mult = 1;
  // The lr of embedding and output weights. Without decoupled_min_lr, they keep the usual minimum.
  std::optional<double> decoupled_lr = std::nullopt;
  std::optional<double> decoupled_min_lr = std::nullopt;
  std::vector<LrOverride> lr_overrides = {};  // the first match wins, even over decoupled_lr
  bool split_by_dtype_and_mesh = false;
};

}  // namespace optbench
