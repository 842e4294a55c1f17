// The CPU kernels, compiled once for each instruction set and chosen at run time.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/accumulation.h"
#include "kernels/coefficients.h"
#include "kernels/cpu/line_kernels.h"
#include "kernels/cpu/matrix_product.h"
#include "kernels/fp8_cast.h"
#include "kernels/tensor_work.h"

namespace optbench::kernels::cpu {

// Elements [begin, end) of a tensor. `begin` is a multiple of kLargestBlock, and so is `end`
// unless it is the tensor's length.
struct UpdateRange {
  const TensorWork* tensor;
  int variant;  // variant_of(tensor->formats)
  const void* grad;
  const Coefficients* coefficients;
  float grad_scale;
  int64_t begin;
  int64_t end;
  // Store a write-only parameter with non-temporal stores, which saves reading it first.
  bool streams_param = false;
};

struct GradientSums {
  double squares = 0;
  int64_t zeros = 0;
};

struct KernelSet {
  std::string isa;
  // Raises maxima.amax_bits to the new values' magnitudes, decoding with maxima.old_scale. Writes
  // no state.
  void (*measure)(const UpdateRange& range, TensorMaxima& maxima);
  // Reads `maxima` only under Scaling::tensor, where the caller must store the new scale.
  void (*update)(const UpdateRange& range, const TensorMaxima& maxima);
  // `count` is at most 2^16. No term passes through more than `count` rounded additions.
  GradientSums (*sum_squares)(Codec codec, const void* codes, int64_t count);
  // `scale` is a Scale's `decode` for the first, and its `encode` for the second. Both round to
  // nearest.
  void (*widen)(Codec codec, const void* codes, int64_t count, float scale, float* values);
  void (*narrow)(Codec codec, const float* values, int64_t count, float scale, void* codes);
  void (*accumulate)(const Accumulation& work);
  // Both return the bits of the patch's largest magnitude, if one scale covers the whole matrix.
  uint32_t (*measure_patch)(const CastWork& work, int64_t patch);
  uint32_t (*cast_patch)(const CastWork& work, int64_t patch, uint32_t matrix_amax_bits);
  // Measure or cast up to kPatchSide consecutive elements that share a scale.
  uint32_t (*measure_run)(const CastWork& work, int64_t first, int64_t length);
  void (*cast_run)(const CastWork& work, int64_t first, int64_t length, float multiplier);
  MultiplyTile multiply_tile;
  LineKernels lines;
};

// The kernel sets that this processor can run, best first. Never empty.
const std::vector<KernelSet>& kernel_sets();

}  // namespace optbench::kernels::cpu
