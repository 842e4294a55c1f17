#pragma once

#include <cstdint>
#include <string>

#include "lib/core/hyperparameters.h"
#include "lib/core/precision.h"
#include "lib/verify/verifier.h"
#include "lib/workload/gradients.h"
#include "lib/workload/weights.h"

namespace optbench::suite {

// One value of every axis, typed. The axis table fills it in, and holds the defaults.
struct CaseConfig {
  Hyperparameters hyperparameters;
  double clip_grad = 0;
  Precision precision;
  std::string model;
  int64_t layers = 0;  // 0: all
  workload::WeightPattern weights{};
  workload::GradientPattern grads{};
  int64_t steps = 0;  // 0: auto
  uint64_t seed = 0;
  int view_offset = 0;
  verify::CheckSelection checks;
  bool low_memory = false;
  std::string backend;
  int threads = 0;  // 0: all
  std::string isa;  // empty: the best
};

}  // namespace optbench::suite
