// The rules of kernels/rules, compiled for one element: for CUDA, and for what the host reads of
// them.
//
// A rule is written once, on a type Real, and included both here and, for each instruction set, in
// cpu/rule-inl.h. So it has no include guard, includes nothing, and uses only the operators and the
// functions below. Each operator is one IEEE fp32 operation. Its Kernel has:
//
//   kFewestMoments, kMostMoments   how many moments it may keep
//   kHot                           the formats that get a kernel of their own
//   prepare(values, c)             on the host, fills in what is its own of the Coefficients
//   advance<kMoments>(c, g, m)     updates the moments; g is scaled, and has any coupled decay
//   kTakesRoot                     if it is there, direction gets the root of advance's denominator
//   direction(c, quotient)         the division, which a CPU overlaps with other elements' stages
//   descend(c, p, direction)       the new weight
#pragma once

#include <cmath>

#include "kernels/coefficients.h"
#include "kernels/formats.h"

namespace optbench::kernels {

using Real = float;
using Constants = Coefficients;

OPTBENCH_INLINE float real(float x) { return x; }
OPTBENCH_INLINE float square_root(float x) { return sqrtf(x); }

OPTBENCH_INLINE float if_greater(float a, float b, float then, float otherwise) {
  return a > b ? then : otherwise;
}

OPTBENCH_INLINE float if_nan(float x, float then, float otherwise) {
  return x != x ? then : otherwise;
}

// What is left of an update once its moments are known. A rule need not use the denominator.
struct Quotient {
  Real numerator;
  Real denominator;
};

template <Rule kRule>
struct Kernel;

#include "generated/kernel_rules.h"

// `g` is scaled and signed.
template <Rule kRule, int kMoments>
OPTBENCH_INLINE void update_element(const Coefficients& c, float g, float& p, float* moments) {
  using K = Kernel<kRule>;
  if (c.coupled) g = g + c.l2 * p;
  Quotient quotient = K::template advance<kMoments>(c, g, moments);
  if constexpr (requires { K::kTakesRoot; })
    quotient.denominator = square_root(quotient.denominator);
  p = K::descend(c, p, K::direction(c, quotient));
}

}  // namespace optbench::kernels
