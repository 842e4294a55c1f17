// What a kernel is told about one tensor.
#pragma once

#include <cstdint>

#include "kernels/formats.h"
#include "kernels/index_map.h"

namespace optbench::kernels {

// An update produces the weight, which is state 0, and then each moment. A state's number is also
// that of its random stream.
inline constexpr int kWeight = 0;
inline constexpr int kFirstMoment = 1;
inline constexpr int kStateCount = kFirstMoment + kMostMoments;

OPTBENCH_INLINE constexpr Codec state_codec(const Formats& formats, int state) {
  return state == kWeight ? formats.master : formats.moment[state - kFirstMoment];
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
  // Its rule updates it in passes of another plan. This plan counts it in the norm, and casts it.
  bool is_staged = false;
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
