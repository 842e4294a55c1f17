// How far an honest step may be from the FP64 step from the same state, element by element. Each
// rule's bound is in rules/, and step_bound.cpp derives the terms that they share.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <limits>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "lib/core/precision.h"
#include "lib/reference/stored_state.h"
#include "lib/reference/update_rules.h"
#include "lib/step/arithmetic.h"

namespace optbench::verify {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNoBound = std::numeric_limits<double>::quiet_NaN();

inline constexpr double kFp32Roundoff = 0x1p-24;
inline constexpr double kFlushedToZero = 0x1p-126;
// What fast math may add to a correctly rounded result: division is good to 2 ulps, and a square
// root, as a reciprocal root and a multiplication, to as much.
inline constexpr double kFastMath = 3 * kFp32Roundoff;

// A whole number of blocks of any size.
inline constexpr size_t kTileLength = 256;

// A codebook has no mantissa, and so is the coarsest.
inline DType coarser_of(DType a, DType b) {
  return traits(b).mantissa_bits < traits(a).mantissa_bits ? b : a;
}

inline double unit_roundoff(DType dtype) {
  return std::ldexp(1.0, -traits(dtype).mantissa_bits - 1);
}

struct alignas(64) Estimates {
  std::array<double, kTileLength> value;
  std::array<double, kTileLength> bound;  // NaN or infinite where there is none
  // The largest magnitude that an implementation may form on the way to the value.
  std::array<double, kTileLength> peak;
};

// At most kTileLength elements of each. A moment that the tensor lacks is zeros.
struct TileInputs {
  std::span<const float> grad;
  const float* weight;
  PerMoment<const float*> moments;
  size_t begin = 0;  // the tile's place in its slice

  template <class Real = double>
  PerMoment<Real> moments_at(size_t i) const {
    PerMoment<Real> values{};
    for (size_t k = 0; k < values.size(); ++k) values[k] = moments[k][i];
    return values;
  }
};

struct TileEstimates {
  TileInputs inputs;
  Estimates weight;
  PerMoment<Estimates> moments;

  // Says of element i that nothing is known of its new values.
  void leave_unbounded(size_t i) {
    const auto clear = [i](Estimates& estimates) {
      estimates.value[i] = estimates.peak[i] = 0;
      estimates.bound[i] = kNoBound;
    };
    clear(weight);
    for (Estimates& moment : moments) clear(moment);
    if (std::isfinite(inputs.weight[i])) weight.value[i] = inputs.weight[i];
  }

  // For any slot of the rule but a parameter that has a master.
  Estimates& of(const Storage& storage, Slot slot) {
    return is_weight(slot) ? weight : moments.at(storage.rule().position_of(slot));
  }
};

// The tile of a slice's inputs from `begin` on.
TileInputs tile_inputs(const Storage& storage, std::span<const float> grad,
                       const reference::StateView& before, size_t begin);

// The errors of the arithmetic that an optimizer declares, from which each rule builds its bound.
struct Roundoff {
  // `math` is what each operation rounds to, and `scaled_in` what a trainer clips in, if one does.
  Roundoff(const reference::Update& update, DType math, std::optional<DType> scaled_in);

  // Of the gradient after scaling and any coupled decay, whose magnitude is `g`.
  double of_gradient(const reference::GradientRule<double>& rule, double grad, double old_p,
                     double g) const {
    const double s = std::fabs(rule.s);
    const double coupled = rounding * (2 * rule.wd * old_p + g) + underflow * (2 + rule.wd);
    return scaling * std::fabs(grad) * s + grad_underflow * (1 + s) +
           (rule.coupled * rule.wd > 0 ? coupled : 0);
  }

  // What |x| and |y| each add to the error of beta x + (1 - beta) y, before its own rounding.
  struct Average {
    double old_value;
    double new_value;
  };
  Average of_average(double beta) const;
  // The error of `result`, which is such an average of `old` and `term` with the new weight `w`.
  double of_averaged(Average average, double w, double old, double term, double term_error,
                     double result) const {
    return average.old_value * std::fabs(old) + average.new_value * std::fabs(term) +
           rounding * std::fabs(result) + w * term_error + 4 * underflow;
  }
  // What |p| adds to the error of a decoupled decay by the share `k`.
  double of_decay(double k) const;

  // For the sums of StepBound::of_sum: the gradient's relative error, and what underflow adds.
  double of_summed_gradient() const { return scaling + 3 * rounding; }
  double of_flushes(double count) const { return 8 * count * underflow; }
  // Of a sum of averages whose new terms have the weight `w`, and the relative error `term_error`.
  double of_summed_average(Average average, double w, double term_error, double held,
                           double change) const;

  DType dtype;
  double rounding;        // of one operation, relative
  double underflow;       // of one operation, absolute
  double scaling;         // of grad * s, relative
  double grad_underflow;  // of grad * s, absolute
};

// How much a value changes if it is rounded to fp32.
inline double fp32_shift(double value) { return std::fabs(value - static_cast<float>(value)); }

// The error of beta^t when beta is first rounded to fp32 and the power is taken in fp32: by a
// running product (t roundings) or by powf (4 ulps).
double fp32_power_error(double beta, int64_t t);
// What that makes the relative error of 1 - beta^t.
double correction_error(double beta, const reference::Update& update);

// The bounds of one rule at one step. They leave out the rounding to a storage format.
class StepBound {
 public:
  virtual ~StepBound() = default;

  void estimate(const TileInputs& inputs, TileEstimates& out) const {
    out.inputs = inputs;
    fill(out);
  }

  // Further windows that an honest weight may lie in, where a rounding decides between outcomes
  // that are far apart. An element with no such outcome has kNoBound in them.
  virtual std::vector<Estimates> other_weights(const TileEstimates& /*tile*/) const { return {}; }

  // How much further weight i moves if the update takes the moments as they were `stored`, and what
  // that adds to its bound.
  struct Shift {
    double value = 0;
    double bound = 0;
  };
  virtual Shift shift_from_stored(const TileEstimates& /*tile*/, size_t /*i*/,
                                  const PerMoment<double>& /*stored*/) const {
    return {};
  }

  // Whether the rule promises that weight i stays finite, although it has no bound.
  virtual bool must_stay_finite(const TileEstimates& /*tile*/, size_t /*i*/) const { return false; }
  // Whether leaving out the rule's eps would move weight i by more than its bound.
  virtual bool shows_eps(const TileEstimates& /*tile*/, size_t /*i*/) const { return false; }
  // Whether leaving out the decay would, in any element, where `decay` does not give its effect.
  virtual bool shows_decay(const TileEstimates& /*tile*/) const { return false; }

  // Why no weight of the tensor has a bound, as a clause on the tensor; empty if they have.
  virtual std::string_view why_unbounded() const { return ""; }

  // For block sums that leave out the step's size: the slot becomes kept * old + moved * direction.
  struct Factors {
    double kept;
    double moved;
  };
  virtual Factors factors_of(Slot /*slot*/) const { return {kNoBound, kNoBound}; }

  // What the decay adds to the weight and to the first moment, as a share of the weight.
  struct Decay {
    double in_weight;
    double in_moment;
  };
  virtual Decay decay() const = 0;

  // The bound on a sum over `count` elements of a slot. `held` is the sum of their magnitudes
  // before the step, and `change` that of the terms which the step adds.
  virtual double of_sum(Slot slot, double held, double change, double count) const = 0;

 private:
  virtual void fill(TileEstimates& tile) const = 0;
};

std::unique_ptr<StepBound> make_step_bound(const reference::Update& update, DType math,
                                           std::optional<DType> scaling = std::nullopt);

// What the listings of a sparse tensor add to the bound on a sum over `count` elements of a slot,
// whose magnitudes add up to `size`.
double sparse_error(const reference::Update& update, const subject::Arithmetic& arithmetic,
                    Slot slot, double size, double count);

// Each rule's file in rules/ defines its own.
#define OPTBENCH_DECLARE(name) \
  std::unique_ptr<StepBound> make_##name##_bound(const reference::Update&, const Roundoff&);
OPTBENCH_RULES(OPTBENCH_DECLARE)
#undef OPTBENCH_DECLARE

}  // namespace optbench::verify
