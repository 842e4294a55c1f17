#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "kernels/matrix_product.h"
#include "lib/core/loss_scaling.h"
#include "lib/core/precision.h"
#include "lib/core/schedule.h"

namespace optbench::optim {

// Options that apply to a step as a whole. A chain has its own, in place of its members'.
struct StepOptions {
  double max_grad_norm = 0;  // 0: no clipping
  // Skip a step whose gradient norm is not finite, as clipping and dynamic loss scaling always do.
  // If all three are off, the norm is not computed, which saves a pass over the gradients.
  bool skip_non_finite = true;
  LossScaling loss_scaling = {};
  Schedule schedule = {};
  // Replaces the schedule's learning rate. `position` counts the applied steps, from 0.
  std::function<double(int64_t position, const ParamGroup& group)> lr_function = nullptr;
};

// What Muon does with a matrix that tensor parallelism splits. The names are Megatron's.
enum class TpMode : uint8_t {
  duplicated,   // every rank gathers and orthogonalises all of it, which gives one rank's bits
  distributed,  // the ranks keep their blocks, and sum the squared norm and each X X'
  blockwise,    // each rank's block is a matrix of its own, with the scale of its own shape
};

struct Options {
  StateFormats formats = {};
  StepOptions step = {};
  Fp8Recipe fp8 = {};  // applies to FP8 parameters only
  uint64_t seed = 0;   // for stochastic rounding
  // Both apply to Muon only.
  kernels::Gemm gemm = kernels::Gemm::ordered;
  TpMode muon_tp_mode = TpMode::duplicated;
};

// Computes the gradients of the loss times `loss_scale`, and returns the unscaled loss.
using Closure = std::function<double(double loss_scale)>;

struct StepResult {
  std::optional<double> loss;  // what the closure returned
  bool success = false;        // false: the step was skipped, and only the loss scale changed
  // grad_norm and num_zeros are empty if the norm was not computed.
  std::optional<float> grad_norm;  // before clipping, with the loss scale divided out
  std::optional<int64_t> num_zeros;
  int64_t parameters_with_gradients = 0;  // 0 after zero_grad() with no set_gradient
  float grad_scale = 1;                   // what each gradient was multiplied by
};

}  // namespace optbench::optim
