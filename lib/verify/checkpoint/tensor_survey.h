// The one pass over a checkpoint's values, from which its health is judged.
#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/verify/checkpoint/array_survey.h"
#include "lib/verify/checkpoint/moment_limits.h"

namespace optbench::verify {

// Where |m| / sqrt(v) is largest. Under scales, m and v are the maxima of the block at `index`.
struct WorstRatio {
  double ratio = 0;
  int64_t index = 0;
  float first = 0;
  float second = 0;
};

// Where a weight is furthest from what its master allows.
struct WorstCast {
  int64_t differing = 0;
  double excess = 0;
  int64_t index = 0;
  float param = 0;
  float master = 0;
};

struct TensorSurvey {
  std::vector<ArraySurvey> arrays;  // in the order of the tensor's
  std::optional<MomentPair> pair;
  // The rest are of that pair.
  WorstRatio worst;
  int64_t underflowed = 0;  // elements whose v is zero and whose m is not
  int64_t stalled = 0;      // elements whose v could not decay in bf16, or in fp16 if it is that
  double direction_squares = 0;   // of the debiased m / (sqrt(v) + eps)
  std::optional<WorstCast> cast;  // set if the tensor has both a parameter and a master

  const ArraySurvey& of(const subject::SavedTensor& tensor,
                        const subject::SavedArray& array) const {
    return arrays.at(static_cast<size_t>(&array - tensor.arrays.data()));
  }
};

// One survey for each of the checkpoint's tensors.
std::vector<TensorSurvey> survey_tensors(subject::Checkpoint& checkpoint, ThreadPool& pool);

// Of a tensor's pair of moments: the coarser rounding of those that have no scale.
DType grid_of(const subject::SavedTensor& tensor, const TensorSurvey& survey);

}  // namespace optbench::verify
