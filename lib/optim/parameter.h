#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "lib/core/dtype.h"
#include "lib/core/shape.h"
#include "lib/core/tensor_shard.h"

namespace optbench::optim {

// An embedding that is also the output layer is held by both ends of a pipeline.
enum class Tie : uint8_t { none, original, copy };

// How a parameter is spread over a mesh. By default every tp rank holds all of it.
struct Placement {
  std::optional<TensorShard> shard = std::nullopt;
  // Each tp rank has only a part of its gradient, as a norm's under sequence parallelism.
  bool is_partial_over_tp = false;
  bool is_expert = false;
  Tie tie = Tie::none;
};

// A view of a contiguous tensor and of its gradient. Both are the caller's, lie in the back end's
// memory and outlive the optimizer. They need only be aligned to their element size.
struct Parameter {
  std::string name;
  Shape shape;
  DType dtype = DType::fp32;
  void* data = nullptr;
  DType grad_dtype = DType::fp32;
  void* grad = nullptr;  // null: none yet. Only zero_grad writes to it.
  size_t group = 0;
  // What decodes an FP8 parameter, in Fp8Recipe::scale_shape: fp32, or E8M0 bytes under MXFP8.
  void* fp8_scales = nullptr;
  // Keys stochastic rounding. By default, its position among the optimizer's parameters.
  std::optional<uint32_t> id = std::nullopt;

  // Read by group_parameters alone.
  bool frozen = false;
  bool is_embedding_or_output = false;
  std::string mesh = {};  // any label of the devices that it is spread over

  Placement placement = {};  // read by DistributedOptimizer alone
};

// Throws InputError, naming the parameter, for a missing or misaligned pointer.
void validate(const Parameter& parameter);
void require_aligned(const Parameter& parameter, std::string_view what, const void* data,
                     DType dtype);

}  // namespace optbench::optim
