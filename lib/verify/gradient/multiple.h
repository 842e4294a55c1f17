// The identity that a gradient g is c times the sum S of its terms, for one c of zero or more.
//
// Each rounding is at most u times its result. Adding up a rank's passes gives its running sums,
// whose magnitudes total T. A reduction over R ranks, before or after that, has R results of at
// most M, the sum of all terms' magnitudes; four more are a division and a cast before it, and
// autograd's own sums. Five scale the whole sum. So |g - c S| <= c u (T + (R + 4) M + 5 |S|), to
// first order. Each probe confines c to a range, and the identity holds if the ranges meet. Nothing
// is fitted, so no fit's error enters the bound.
#pragma once

#include <functional>
#include <limits>
#include <optional>

#include "lib/verify/gradient/step_ledger.h"

namespace optbench::verify {

struct Multiples {
  double least = 0;
  double most = std::numeric_limits<double>::infinity();

  bool is_empty() const { return !(least <= most); }
  // Whether the terms were large enough to tell c from twice c.
  bool is_known() const { return !is_empty() && most < 2 * least; }
  double middle() const { return (least + most) / 2; }
  bool contains(double value) const { return least <= value && value <= most; }
  Multiples within(const Multiples& other) const {
    return {std::max(least, other.least), std::min(most, other.most)};
  }
  Multiples times(double factor) const { return {least * factor, most * factor}; }
};

// A guess at how a gradient was made. The default is the plain sum.
struct Making {
  // What each term counts for, beside its share.
  std::function<double(const PassTerm&)> weight = nullptr;
  // What else was added to the gradient, if anything, in the units of the terms.
  std::function<double(const GivenGradient&, size_t probe)> added = nullptr;
  // Elements of this magnitude may have been larger, and clamped.
  double clamp = std::numeric_limits<double>::infinity();
  std::optional<DType> dtype = std::nullopt;  // that the sum went through, beside its own
  double slack = 1;                           // widens the bound, for weights that were fitted
  bool skips_zeros = false;                   // elements that are zero may have been masked
};

// The equation at one probe, with the clipping that was seen divided out of `given`.
struct ProbeEquation {
  size_t probe = 0;
  double given = 0;
  double sum = 0;
  double error = 0;     // the bound, for c = 1
  double absolute = 0;  // what underflow may take from `given`, whatever c is
};

// Leaves out the probes that the rank does not hold, and those with a value that is not finite.
std::vector<ProbeEquation> equations_of(const GivenGradient& gradient, const Making& making = {});

Multiples multiples_of(const GivenGradient& gradient, const Making& making = {});

}  // namespace optbench::verify
