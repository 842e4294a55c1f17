// What an optimizer declares of how it computes and rounds one tensor, beyond its storage formats.
#pragma once

#include <optional>

#include "lib/core/precision.h"

namespace optbench::subject {

// A sparse gradient or momentum may list an element several times, and each listing is added with
// a rounding of its own. Both fields are maxima over the tensor's elements.
struct SparseTerms {
  double count = 0;
  double magnitude = 0;  // the sum of an element's listings, without their signs
};

struct Arithmetic {
  DType math = DType::fp32;  // what each operation rounds to
  // Set where a trainer unscales and clips in place, in this dtype and by a factor of its own.
  std::optional<DType> scaling = std::nullopt;
  // For a sampled tensor with a single scale: the largest magnitude in the whole of each slot.
  PerSlot<float> amax = {};
  std::optional<SparseTerms> sparse = std::nullopt;
};

}  // namespace optbench::subject
