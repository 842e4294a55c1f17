// What a kernel is told about one tensor.
#pragma once

#include <cstdint>

#include "kernels/formats.h"
#include "kernels/index_map.h"

namespace optbench::kernels {

// The values that an update produces. The order numbers their random streams.
inline constexpr int kWeight = 0;
inline constexpr int kExpAvg = 1;
inline constexpr int kExpAvgSq = 2;
inline constexpr int kMaxExpAvgSq = 3;
inline constexpr int kStateCount = 4;

OPTBENCH_INLINE constexpr Codec state_codec(const Formats& formats, int state) {
  if (state == kWeight) return formats.master;
  if (state == kExpAvg) return formats.exp_avg;
  return state == kExpAvgSq || formats.amsgrad ? formats.exp_avg_sq : Codec::none;
}

struct StateArray {
  void* codes = nullptr;  // 16-byte aligned
  float* scales = nullptr;
};

struct TensorWork {
  int64_t length = 0;
  void* param = nullptr;          // aligned to its element only
  StateArray state[kStateCount];  // state[kWeight] is the master, if there is one
  Formats formats;
  int block = 0;          // elements per scale, under Scaling::block
  uint32_t id = 0;        // keys the tensor's random streams
  IndexMap logical = {};  // and this gives their counters
};

// What may change from step to step.
struct TensorInput {
  const void* grad = nullptr;  // null: the tensor is left alone
  uint32_t rule = 0;           // its Coefficients
};

// The `index`th run of a back end's chunk length within a tensor.
struct Chunk {
  uint32_t tensor;
  uint32_t index;
};

// What the measuring pass leaves for the writing pass under Scaling::tensor. The old scales are
// copied here because the writing pass replaces them while other chunks still decode.
struct TensorMaxima {
  uint32_t amax_bits[kStateCount];
  float old_scale[kStateCount];
};

}  // namespace optbench::kernels
