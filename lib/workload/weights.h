#pragma once

#include <cstdint>
#include <span>

#include "lib/workload/model.h"

namespace optbench::workload {

enum class WeightPattern : uint8_t {
  model,  // the stored weights, or normal ones of deviation 0.02
  edge,   // the same, with one in four replaced by a zero, subnormal, huge or non-finite value
};

// Initial weights, before they are rounded to the parameter's dtype.
class Weights {
 public:
  Weights(const Model& model, WeightPattern pattern, uint64_t seed)
      : model_(model), pattern_(pattern), seed_(seed) {}

  void fill(size_t tensor, int64_t first, std::span<float> values) const;

 private:
  const Model& model_;
  WeightPattern pattern_;
  uint64_t seed_;
};

}  // namespace optbench::workload
