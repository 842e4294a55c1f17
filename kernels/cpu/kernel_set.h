// The CPU kernels, compiled once for each instruction set and chosen at run time.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/adam.h"
#include "kernels/tensor_work.h"

namespace optbench::kernels::cpu {

// Elements [begin, end) of a tensor. `begin` is a multiple of kLargestBlock, and so is `end`
// unless it is the tensor's length.
struct UpdateRange {
  const TensorWork* tensor;
  const AdamCoefficients* coefficients;
  float grad_scale;
  int64_t begin;
  int64_t end;
};

struct KernelSet {
  std::string isa;
  // Raises maxima.amax_bits to the new values' magnitudes, decoding with maxima.old_scale. Writes
  // no state.
  void (*measure)(const UpdateRange& range, TensorMaxima& maxima);
  // Reads `maxima` under Scaling::tensor only, and leaves the tensor's own scale to the caller.
  void (*update)(const UpdateRange& range, const TensorMaxima& maxima);
  // No term passes through more than `count` additions that round.
  double (*sum_squares)(Codec codec, const void* codes, int64_t count);
  // values = decode(codes) * scale, and codes = encode_nearest(values * scale).
  void (*widen)(Codec codec, const void* codes, int64_t count, float scale, float* values);
  void (*narrow)(Codec codec, const float* values, int64_t count, float scale, void* codes);
};

// Those that this processor runs, best first. Never empty.
const std::vector<KernelSet>& kernel_sets();

}  // namespace optbench::kernels::cpu
