// How far an honest step may be from the FP64 step from the same state, element by element.
// docs/checks.md derives each term.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <limits>
#include <span>

#include "lib/core/precision.h"
#include "lib/reference/stored_state.h"
#include "lib/reference/update_rules.h"
#include "lib/step/arithmetic.h"

namespace optbench::verify {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

inline constexpr double kFp32Roundoff = 0x1p-24;
inline constexpr double kFlushedToZero = 0x1p-126;

// A whole number of blocks of any size.
inline constexpr size_t kTileLength = 256;

inline double unit_roundoff(DType dtype) {
  return std::ldexp(1.0, -traits(dtype).mantissa_bits - 1);
}

struct Estimates {
  std::array<double, kTileLength> value;
  std::array<double, kTileLength> bound;  // NaN or infinite where there is none
};

struct TileEstimates {
  Estimates weight;
  Estimates first;  // exp_avg, or the momentum buffer
  Estimates second;
  Estimates second_max;
  // The weight if the second moment overflows, which leaves only the decay.
  Estimates decayed_weight;
  // The largest magnitudes that an implementation may form on the way to each moment.
  std::array<double, kTileLength> first_peak;
  std::array<double, kTileLength> second_peak;
};

// At most kTileLength elements of each. A moment that the rule lacks is zeros.
struct TileInputs {
  std::span<const float> grad;
  const float* weight;
  const float* first;
  const float* second;
  const float* second_max;
};

// Where TileEstimates::first is stored, if it is.
inline Slot first_moment_of(const Storage& storage) {
  return storage.has(Slot::exp_avg) ? Slot::exp_avg : Slot::momentum_buffer;
}

// The tile of a slice's inputs from `begin` on.
TileInputs tile_inputs(const Storage& storage, std::span<const float> grad,
                       const reference::StateView& before, size_t begin);

// For any slot but a parameter that has a master.
Estimates& estimates_of(Slot slot, TileEstimates& tile);

class StepBound {
 public:
  // `math` is what each operation rounds to, and `scaling` what a trainer clips in, if one does.
  StepBound(const reference::Update& update, DType math,
            std::optional<DType> scaling = std::nullopt);

  // The bounds leave out the rounding to a storage format.
  void estimate(const TileInputs& inputs, TileEstimates& out) const;

  // How much further the weight moves if the update takes the moments as they were stored, and what
  // that adds to its bound. `second` is the one that it divides by.
  struct Shift {
    double value;
    double bound;
  };
  Shift shift_from_stored(const TileEstimates& exact, size_t i, double first, double second) const;

  // The bound on a sum over `count` elements of a slot. `held` is the sum of their magnitudes
  // before the step, and `change` that of the terms which it adds: for a weight, as the new moments
  // give.
  double of_sum(Slot slot, double held, double change, double count) const;
  // What the listings of a sparse tensor add to such a sum, whose magnitudes add up to `size`.
  double of_sparse_terms(Slot slot, const subject::SparseTerms& terms, double size,
                         double count) const;

  // What the decay adds to the weight and to the first moment, as a share of the weight.
  double decay_in_weight() const;
  double decay_in_first() const;
  double eps() const { return is_adam_ ? adam_.eps : 0; }
  // Whether leaving eps out would move weight i of a tile by more than its bound.
  bool shows_eps(const TileEstimates& exact, size_t i) const;
  // What an implementation may multiply the second moment by before it takes the root.
  double second_correction() const { return is_adam_ ? adam_.c * adam_.c : 0; }

  struct Terms {
    double rounding;        // of one operation, relative
    double underflow;       // of one operation, absolute
    double scaling;         // of grad * s, relative
    double grad_underflow;  // of grad * s, absolute
    double old_m;           // what |m| before the step adds to the error of m
    double new_g;           // what |g| adds
    double old_v;
    double new_g_squared;
    double denominator;  // of sqrt(v) * c, relative, beyond that of v
    double update;       // of a * m / d, relative, beyond those of m and d
    double decay;        // what |p| adds when the decay is decoupled
  };

 private:
  bool is_adam_;
  reference::Adam<double> adam_;
  reference::Sgd<double> sgd_;
  Terms terms_{};
};

}  // namespace optbench::verify
