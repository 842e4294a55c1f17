// Storing a value adds half of the format's spacing at that value to its bound, or a whole spacing
// under stochastic rounding. A scaled format adds the worst spacing that any scale gives, and a
// codebook adds half the gap between the codes on either side.
#include "lib/verify/bounds/storage_bound.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "lib/core/host/vectorised.h"
#include "lib/reference/rounding.h"

namespace optbench::verify {
namespace {

struct Spacing {
  bool scaled;      // a scale moves the binades, so only the worst place in one can be assumed
  double least;     // the smallest normal magnitude
  double share;     // of a magnitude's binade that rounding can take
  double relative;  // from multiplying by scales in fp32
  double most;      // times a magnitude, which rounding to nearest cannot pass: zero is a value too
};

OPTBENCH_VECTORISED void widen_all(const Spacing spacing, const double* __restrict value,
                                   std::span<double> bound) {
  for (size_t i = 0; i < bound.size(); ++i) {
    const double magnitude = std::fabs(value[i]) + bound[i];
    const double binade = spacing.scaled ? magnitude : reference::binade(magnitude);
    bound[i] +=
        std::min(std::max(binade, spacing.least) * spacing.share, magnitude * spacing.most) +
        magnitude * spacing.relative + kFlushedToZero;
  }
}

// `amax` is the largest stored magnitude under the same scale.
void allow_for_storage(const SlotFormat& format, DType math, float amax, size_t begin, size_t end,
                       Estimates& estimates) {
  const bool stochastic = format.rounding == Rounding::stochastic;
  if (format.lossless() || (format.dtype == math && !format.scaled && !stochastic)) return;
  const double u = unit_roundoff(format.dtype);
  Spacing spacing{format.scaled, std::ldexp(1.0, traits(format.dtype).min_exponent),
                  stochastic ? 2 * u : u, 0, stochastic ? std::numeric_limits<double>::max() : 1};
  if (format.scaled) {
    // The largest value lost at most 2u when it was stored; 4u also covers the scale's roundings.
    const double scale = amax / (traits(format.dtype).scaled_max * (1 - 4 * u));
    spacing.least *= std::max(scale, kFlushedToZero);
    spacing.relative = 5 * kFp32Roundoff;
  }
  widen_all(spacing, estimates.value.data() + begin,
            std::span(estimates.bound).subspan(begin, end - begin));
}

// std::lower_bound with no branch, since one on random values is mispredicted at every step.
ptrdiff_t count_below(const std::vector<float>& codes, double share) {
  size_t first = 0;
  for (size_t count = codes.size(); count > 1; count -= count / 2)
    first += count / 2 * static_cast<size_t>(codes[first + count / 2 - 1] < share);
  return static_cast<ptrdiff_t>(first) + static_cast<ptrdiff_t>(codes[first] < share);
}

// How far from `share` of a block's scale its code may be.
double code_error(const std::vector<float>& codes, double share, Rounding rounding) {
  const ptrdiff_t above = count_below(codes, share);
  const auto gap_below = [&](ptrdiff_t code) {
    const auto at = static_cast<size_t>(std::clamp<ptrdiff_t>(code, 1, std::ssize(codes) - 1));
    return double{codes[at]} - codes[at - 1];
  };
  const double outside = std::max({codes.front() - share, share - codes.back(), 0.0});
  if (rounding == Rounding::nearest) return std::max(outside, gap_below(above) / 2);
  return outside + std::max({gap_below(above - 1), gap_below(above), gap_below(above + 1)});
}

// The scale is the block's largest unrounded magnitude, known to within that value's bound. The
// distance to a code moves no faster than the value or the scale does.
void allow_for_codes(const Codebook& book, Rounding rounding, DType math, size_t begin, size_t end,
                     Estimates& estimates) {
  const double math_max = traits(math).max;
  double least = book.least_scale;
  double most = book.least_scale;
  for (size_t i = begin; i < end; ++i) {
    const double magnitude = std::fabs(estimates.value[i]);
    if (!std::isfinite(magnitude + estimates.bound[i])) continue;
    // A value that overflows on its way may be left out of the scale.
    if (estimates.peak[i] <= math_max) least = std::max(least, magnitude - estimates.bound[i]);
    most = std::max(most, magnitude + estimates.bound[i]);
  }
  for (size_t i = begin; i < end && most > 0; ++i) {
    const double magnitude = std::fabs(estimates.value[i]);
    if (!std::isfinite(magnitude)) continue;
    // A table moves the value by half its spacing, and so its nearest code by as much again.
    const double code =
        most * (code_error(book.codes, estimates.value[i] / most, rounding) + book.resolution);
    const double from_scale = (magnitude + code) * (most - least) / most;
    // Dividing, comparing and multiplying in fp32.
    estimates.bound[i] +=
        estimates.bound[i] + code + 2 * from_scale + 5 * 0x1p-24 * (magnitude + code);
  }
}

// Half the gap between two codes, times the largest scale that puts `value` between them. A signed
// table mirrors its positive codes, but lacks -1, so there the whole of the last gap counts.
double worst_code_error(const Codebook& book, double value, double amax) {
  const std::vector<float>& codes = book.codes;
  const double most = std::max(amax, book.least_scale);
  const double magnitude = std::fabs(value);
  double worst = 0;
  for (size_t high = codes.size() - 1; high > 0 && codes[high] * most >= magnitude; --high) {
    const double low = codes[high - 1];
    const double scale = low > 0 ? std::min(most, magnitude / low) : most;
    const double share = value < 0 && high + 1 == codes.size() ? 1 : 0.5;
    worst = std::max(worst, share * (codes[high] - low) * scale);
    if (low <= 0) break;
  }
  return worst;
}

// Half a unit in the last place, or half the least code.
double worst_minifloat_error(const FormatSpec& format, double value, float amax) {
  const double scale = std::max<double>(amax / format.scaled_max, 0x1p-126);
  return std::max(std::ldexp(std::fabs(value), -format.mantissa_bits - 1),
                  std::ldexp(scale, format.min_exponent - format.mantissa_bits - 1));
}

}  // namespace

double rescaling_bound(const SlotFormat& format, float value, float amax) {
  const double rounding = format.codebook
                              ? worst_code_error(*format.codebook, value, amax)
                              : worst_minifloat_error(traits(format.dtype), value, amax);
  // The fp32 roundings of the scale, its inverse and the two products.
  return rounding + 5 * kFp32Roundoff * (std::fabs(value) + rounding) + 0x1p-149;
}

void widen_for_storage(const SlotFormat& format, const subject::Arithmetic& arithmetic, Slot slot,
                       std::span<const float> stored, float tensor_amax, Estimates& estimates) {
  const bool by_block = format.scaled && format.block != kPerTensor;
  const size_t length = by_block ? static_cast<size_t>(format.block) : stored.size();
  for (size_t first = 0; first < stored.size(); first += length) {
    const size_t end = std::min(first + length, stored.size());
    if (format.codebook) {
      allow_for_codes(*format.codebook, format.rounding, arithmetic.math, first, end, estimates);
      continue;
    }
    const float amax = by_block
                           ? reference::largest_finite_magnitude(stored.subspan(first, end - first))
                           : std::max(tensor_amax, arithmetic.amax[slot]);
    allow_for_storage(format, arithmetic.math, amax, first, end, estimates);
  }
}

}  // namespace optbench::verify
