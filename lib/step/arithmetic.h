// What an optimizer declares of how it computes and rounds one tensor, beyond its storage formats.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "lib/core/precision.h"

namespace optbench::subject {

// A block's values are divided by their largest magnitude, and each becomes one of the codes.
struct Codebook {
  std::vector<float> codes;  // ascending, within [-1, 1]
  double least_scale = 0;
  // The spacing of a table that values are looked up in, in place of a search.
  double resolution = 0;
};

// A sparse gradient or momentum may list an element several times, and each listing is added with
// a rounding of its own. These are the largest of any element in the tensor.
struct SparseTerms {
  double count = 0;
  double magnitude = 0;  // the sum of an element's listings, without their signs
};

struct Arithmetic {
  DType math = DType::fp32;  // what each operation rounds to
  // Set where a trainer unscales and clips in place, in this dtype and by a factor of its own.
  std::optional<DType> scaling = std::nullopt;
  // Such a slot's format is scaled fp8, for its size and its block.
  PerSlot<std::shared_ptr<const Codebook>> codebooks = {};
  // Under one scale for a tensor that was sampled: the largest magnitude in all of it.
  PerSlot<float> amax = {};
  std::optional<SparseTerms> sparse = std::nullopt;
};

}  // namespace optbench::subject
