// The CUDA kernels' own source, compiled for the host.
#include "kernels/cuda/cast.cu"      // NOLINT(bugprone-suspicious-include)
#include "kernels/cuda/lines.cu"     // NOLINT(bugprone-suspicious-include)
#include "kernels/cuda/matrices.cu"  // NOLINT(bugprone-suspicious-include)
#include "kernels/cuda/measure.cu"   // NOLINT(bugprone-suspicious-include)
#include "kernels/cuda/norm.cu"      // NOLINT(bugprone-suspicious-include)
#include "kernels/cuda/shards.cu"    // NOLINT(bugprone-suspicious-include)
#include "kernels/cuda/update.cu"    // NOLINT(bugprone-suspicious-include)
