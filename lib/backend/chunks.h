#pragma once

#include <cstdint>
#include <vector>

#include "kernels/tensor_work.h"

namespace optbench::backend {

// Appends the chunks of each tensor that `wanted` accepts. An empty tensor has none.
template <class Predicate>
void append_chunks(const std::vector<kernels::TensorWork>& tensors, int64_t chunk_length,
                   Predicate wanted, std::vector<kernels::Chunk>& chunks) {
  for (uint32_t tensor = 0; tensor < tensors.size(); ++tensor) {
    if (!wanted(tensors[tensor])) continue;
    for (uint32_t index = 0; index * chunk_length < tensors[tensor].length; ++index) {
      chunks.push_back({tensor, index});
    }
  }
}

}  // namespace optbench::backend
