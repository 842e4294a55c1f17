// Queues the CUDA kernels on a stream. Every pointer is to device memory, and nothing here waits.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/accumulation.h"
#include "kernels/coefficients.h"
#include "kernels/exact_sum.h"
#include "kernels/fp8_cast.h"
#include "kernels/grad_norm.h"
#include "kernels/line_sums.h"
#include "kernels/matrix_cast.h"
#include "kernels/matrix_product.h"
#include "kernels/shard_cast.h"
#include "kernels/tensor_work.h"

namespace optbench::kernels::cuda {

inline constexpr int kThreads = 256;
// The update, its measuring pass and the norm give each chunk to one warp, so that a small tensor
// does not occupy a whole thread block.
inline constexpr int64_t kChunkLength = 1024;

struct ChunkList {
  const TensorWork* tensors;
  const TensorInput* inputs;
  const Chunk* chunks;
  uint32_t count;
};

// The norm kernels' accumulators, which are zeroed before each sum.
struct NormScratch {
  double rounded_sum;
  unsigned long long zeros;
  ExactSum exact_sum;
};

struct UpdateArguments {
  ChunkList work;
  const Coefficients* rules;
  const StepOutcome* outcome;
  TensorMaxima* maxima;  // one per tensor, zeroed before the measuring pass
  // Null, or CastArguments::amax_bits, which the update raises if update_measures_cast says so.
  uint32_t* cast_amax_bits;
};

// Whether the update can find the maximum that an FP8 parameter's cast needs. That of a scaled
// master is known only once the master has been rounded.
OPTBENCH_INLINE constexpr bool update_measures_cast(const Formats& formats) {
  return formats.param == Codec::none && formats.master == Codec::fp32;
}

struct CastArguments {
  const CastWork* casts;
  uint32_t cast_count;
  Codec master_codec;  // of every cast
  const Chunk* patches;
  uint32_t patch_count;
  // The leading patches, which belong to the tensorwise casts whose maximum is not yet known.
  uint32_t unmeasured_patches;
  bool any_delayed;
  uint32_t* amax_bits;  // by CastWork::tensor; zeroed before the update
  // `outcome` is null outside a step. Within a step, only the tensors that it updated are cast.
  const StepOutcome* outcome;
  const TensorInput* inputs;
};

// Computes the gradient norm of all chunks, the clip factor and the skip flag, into `outcome`.
cudaError_t launch_norm(const ChunkList& work, const NormRequest& request, NormScratch* scratch,
                        StepOutcome* outcome, cudaStream_t stream);

// Sums the squares into `scratch`: exactly, or else in double while also counting the zeros.
cudaError_t launch_sum(const ChunkList& work, bool exact, NormScratch* scratch,
                       cudaStream_t stream);
// The most additions that a term of the rounded sum passes through.
int64_t depth_of_sum(const ChunkList& work);

// Finds the new maxima of tensors under Scaling::tensor, which launch_update then scales by.
// `any_coupled` says whether any of the rules adds its decay to the gradient.
cudaError_t launch_measure(int variant, bool any_coupled, const UpdateArguments& arguments,
                           cudaStream_t stream);

// Every chunk's tensor must have formats of this variant (kernels/cuda/variants.h).
cudaError_t launch_update(int variant, const UpdateArguments& arguments, cudaStream_t stream);

cudaError_t launch_casts(const CastArguments& arguments, cudaStream_t stream);

cudaError_t launch_accumulation(const Accumulation& work, cudaStream_t stream);
cudaError_t launch_shard_cast(const ShardCast& work, ShardPass pass, cudaStream_t stream);

// The ordered product, whatever work.gemm says.
cudaError_t launch_product(const MatrixProduct& work, cudaStream_t stream);
cudaError_t launch_matrix_cast(const MatrixCast& work, MatrixPass pass, cudaStream_t stream);

// Adds to the sums, which must be zeros.
cudaError_t launch_line_sums(const LineSums& work, cudaStream_t stream);

// Fails if this build holds no code for the current device.
cudaError_t probe_kernels();

}  // namespace optbench::kernels::cuda
