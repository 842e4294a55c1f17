// The reference's FP8 cast, which replaces values with what their codes would decode to.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "lib/core/fp8_recipe.h"

namespace optbench::reference {

enum class Operand : uint8_t { weight, activation, gradient };

// Casts one row-major matrix repeatedly. For each cast, call measure on every element, then
// quantise, then next_cast. `first` is the flat index of values[0].
class Fp8Quantiser {
 public:
  Fp8Quantiser(const Fp8Recipe& recipe, Operand operand, BlockShape matrix);

  void measure(int64_t first, std::span<const float> values);
  void quantise(int64_t first, std::span<float> values) const;
  void next_cast();
  // Each block's maximum so far. Ranks that each measured a part must reduce these before quantise.
  std::span<float> maxima() { return maxima_; }

  // Calls measure, quantise and next_cast on the whole matrix.
  void cast(std::span<float> values);
  // Adds the maximum that `earlier` measured to this quantiser's history, for delayed scaling.
  void remember(const Fp8Quantiser& earlier);

 private:
  template <class Visit>
  void for_each_block(int64_t first, size_t count, Visit visit) const;
  float scale_for(float amax) const;

  Fp8Recipe recipe_;
  bool e5m2_;
  float range_;
  int64_t columns_;
  BlockShape block_;
  std::vector<float> maxima_;  // one per block
  std::deque<float> history_;  // the maxima of earlier casts, the latest first
  float delayed_scale_ = 1;
};

}  // namespace optbench::reference
