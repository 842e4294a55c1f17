// Cuts tensors and FP8 matrices into the units of work that threads or thread blocks take.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/fp8_cast.h"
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

// The position of each tensor's first chunk. A tensor's chunks must be adjacent.
inline std::vector<uint32_t> first_chunks(const std::vector<kernels::Chunk>& chunks,
                                          size_t tensors) {
  std::vector<uint32_t> firsts(tensors);
  for (uint32_t chunk = 0; chunk < chunks.size(); ++chunk) {
    if (chunks[chunk].index == 0) firsts[chunks[chunk].tensor] = chunk;
  }
  return firsts;
}

inline std::vector<kernels::Chunk> patches_of(const std::vector<kernels::CastWork>& casts) {
  std::vector<kernels::Chunk> patches;
  for (uint32_t cast = 0; cast < casts.size(); ++cast) {
    const int64_t count =
        kernels::patches_along(casts[cast].rows) * kernels::patches_along(casts[cast].columns);
    for (uint32_t index = 0; index < count; ++index) patches.push_back({cast, index});
  }
  return patches;
}

}  // namespace optbench::backend
