#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "lib/core/dtype.h"
#include "lib/core/matrix_layout.h"
#include "lib/core/shape.h"
#include "lib/core/tensor_shard.h"

namespace optbench::optim {

// For an embedding tied to the output layer, the first stage has the original and the last a copy.
enum class Tie : uint8_t { none, original, copy };

// How a parameter is spread over a mesh. By default every tp rank holds all of it.
struct Placement {
  std::optional<TensorShard> shard = std::nullopt;
  // The gradient must be summed over tp, as a LayerNorm's must under sequence parallelism.
  bool is_partial_over_tp = false;
  bool is_expert = false;
  Tie tie = Tie::none;
};

// A view of a contiguous tensor and of its gradient. The caller owns both; they must lie in the
// back end's memory and outlive the optimizer, and need only be aligned to their element size.
struct Parameter {
  std::string name;
  Shape shape;
  DType dtype = DType::fp32;
  void* data = nullptr;
  DType grad_dtype = DType::fp32;
  void* grad = nullptr;  // null: no gradient yet. The optimizer writes it only in zero_grad.
  size_t group = 0;
  // An FP8 parameter's decoding scales, in Fp8Recipe::scale_shape: fp32, or E8M0 bytes for MXFP8.
  void* fp8_scales = nullptr;
  // Picks the random stream for stochastic rounding. By default, the parameter's position.
  std::optional<uint32_t> id = std::nullopt;

  // Only group_parameters reads these three.
  bool frozen = false;
  bool is_embedding_or_output = false;
  std::string mesh = {};  // any label for the devices that hold the parameter

  Placement placement = {};  // only DistributedOptimizer reads this

  // The matrices that Muon orthogonalises, such as a fused weight's Q, K and V. By default, those
  // that the shape implies.
  std::optional<MatrixLayout> matrices = std::nullopt;

  // Keeps fp32 moments and an fp32 master, whatever the optimizer's formats. A remainder master
  // stays one, since it loses nothing.
  bool keeps_fp32_state = false;
};

}  // namespace optbench::optim
