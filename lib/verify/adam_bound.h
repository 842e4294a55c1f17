// How far an honest Adam step may be from the FP64 step from the same state, element by element.
// docs/checks.md derives each term.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "lib/core/precision.h"
#include "lib/reference/adam.h"

namespace optbench::verify {

// A whole number of blocks of any size.
inline constexpr size_t kTileLength = 256;

struct Estimates {
  std::array<double, kTileLength> value;
  std::array<double, kTileLength> bound;  // NaN or infinite where there is none
};

struct TileEstimates {
  Estimates weight;
  Estimates exp_avg;
  Estimates exp_avg_sq;
  // The weight if the second moment overflows, which leaves only the decay.
  Estimates decayed_weight;
  // The largest magnitudes that an implementation may form on the way to each moment.
  std::array<double, kTileLength> first_peak;
  std::array<double, kTileLength> second_peak;
};

class AdamBound {
 public:
  // `math` is what each operation rounds to.
  AdamBound(const Hyperparameters& values, int64_t step, float grad_scale, DType math);

  // At most kTileLength elements. The bounds leave out the rounding to a storage format.
  void estimate(std::span<const float> grad, const float* p, const float* m, const float* v,
                TileEstimates& out) const;

  const reference::Adam<double>& exact() const { return exact_; }

  struct Terms {
    double rounding;   // of one operation, relative
    double underflow;  // of one operation, absolute
    double scaling;    // of grad * s, relative
    double old_m;      // what |m| before the step adds to the error of m
    double new_g;      // what |g| adds
    double old_v;
    double new_g_squared;
    double denominator;  // of sqrt(v) * c, relative, beyond that of v
    double update;       // of a * m / d, relative, beyond those of m and d
    double decay;        // what |p| adds when the decay is decoupled
  };

 private:
  reference::Adam<double> exact_;
  Terms terms_{};
};

// Widens each bound by the rounding to `format`. `amax` is the largest stored magnitude under the
// same scale.
void allow_for_storage(const SlotFormat& format, DType math, float amax, size_t begin, size_t end,
                       Estimates& estimates);

}  // namespace optbench::verify
