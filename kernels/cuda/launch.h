// Queues the CUDA kernels on a stream. Every pointer is to device memory, and nothing here waits.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/adam.h"
#include "kernels/exact_sum.h"
#include "kernels/grad_norm.h"
#include "kernels/tensor_work.h"

namespace optbench::kernels::cuda {

inline constexpr int kThreads = 256;
inline constexpr int64_t kChunkLength = 8192;

struct ChunkList {
  const TensorWork* tensors;
  const Chunk* chunks;
  uint32_t count;
};

// Zeroed before each step.
struct NormScratch {
  double rounded_sum;
  ExactSum exact_sum;
};

struct UpdateArguments {
  ChunkList work;
  const AdamCoefficients* groups;
  const StepOutcome* outcome;
  TensorMaxima* maxima;  // one per tensor, zeroed before the measuring pass
};

// The norm of all chunks' gradients, then the clip factor and skip flag, into `outcome`.
cudaError_t launch_norm(const ChunkList& work, const NormRequest& request, NormScratch* scratch,
                        StepOutcome* outcome, cudaStream_t stream);

// The first pass, for chunks under Scaling::tensor.
cudaError_t launch_measure(const UpdateArguments& arguments, cudaStream_t stream);

// Every chunk's tensor must have formats of this variant (kernels/formats.h).
cudaError_t launch_update(int variant, const UpdateArguments& arguments, cudaStream_t stream);

// Fails if this build holds no code for the current device.
cudaError_t probe_kernels();

}  // namespace optbench::kernels::cuda
