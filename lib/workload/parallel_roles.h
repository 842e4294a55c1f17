// What a tensor's name says about how real trainers spread it.
#pragma once

#include "lib/workload/model.h"

namespace optbench::workload {

struct ParallelRole {
  // How the tensor is divided among tensor-parallel (tp) ranks.
  enum class Split : uint8_t {
    none,
    even,
    query_heads,  // even, and between heads
    key_heads,
    vocabulary,  // even, or else with padding
    uneven,
  };
  // When each tp rank computes only a part of the gradient.
  enum class Partial : uint8_t { never, with_sequence_parallel, always };

  Split split = Split::none;
  size_t dimension = 0;
  int64_t sections = 1;
  Partial partial = Partial::never;
  std::optional<int64_t> expert = std::nullopt;
  std::optional<int64_t> layer = std::nullopt;  // counted among the model's layers
  bool is_input = false;                        // it comes before the layers, as an embedding does
  bool is_tied = false;                         // an embedding that is the output layer too
};

// A role for each tensor. Dimensions are those of TensorSpec::grouping_shape.
std::vector<ParallelRole> parallel_roles(const Model& model);

}  // namespace optbench::workload
