// The exact gradient norm, and the factor that clips by it.
#pragma once

#include <array>
#include <span>

namespace optbench::reference {

class SumOfSquares {
 public:
  void add(std::span<const float> values);
  void add(const SumOfSquares& other);
  // The exact sum, rounded once; NaN after any NaN, and otherwise infinite after any infinity.
  double rounded() const;

 private:
  __extension__ using Wide = unsigned __int128;

  void add_one(float value);

  // Bin e counts in units of 2^(2e - 300), the square of the last place at exponent e. The last bin
  // counts infinities in its low half and NaNs in its high half.
  std::array<Wide, 256> bins_{};
};

float gradient_norm(const SumOfSquares& sum, double loss_scale);

// The factor that unscales and clips the gradients. A `max_norm` of 0 means no clipping.
float gradient_scale(float norm, double max_norm, double loss_scale);

}  // namespace optbench::reference
