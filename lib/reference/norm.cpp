#include "lib/reference/norm.h"

#include <algorithm>
#include <bit>
#include <bitset>
#include <cmath>
#include <cstdint>
#include <limits>

#include "lib/core/host/vectorised.h"

namespace optbench::reference {
namespace {

constexpr size_t kNonFinite = 255;

// Bit i is worth 2^(i - 300).
using Binary = std::bitset<704>;

double nearest_double(const Binary& number) {
  size_t top = number.size();
  while (top > 53 && !number[top - 1]) --top;
  const size_t last_kept = top - 53;
  uint64_t significand = 0;
  for (size_t bit = top; bit > last_kept; --bit)
    significand = 2 * significand + (number[bit - 1] ? 1 : 0);
  if (last_kept > 0 && number[last_kept - 1]) {
    const bool above_half = (number << (number.size() - (last_kept - 1))).any();
    if (above_half || significand % 2 == 1) ++significand;
  }
  return std::ldexp(static_cast<double>(significand), static_cast<int>(last_kept) - 300);
}

// The sum of this many numbers of 48 bits fits in 64.
constexpr size_t kMostSquaresAtOnce = 4096;
// A square is split in two words if its value's exponent is at most this far below the largest.
constexpr uint32_t kNearExponents = 24;

uint32_t exponent_of(float value) { return (std::bit_cast<uint32_t>(value) >> 23) & 0xFF; }

OPTBENCH_VECTORISED uint32_t largest_exponent(std::span<const float> values) {
  uint32_t largest = 0;
  for (const float value : values) largest = std::max(largest, exponent_of(value));
  return largest;
}

struct NearSquares {
  uint64_t high;      // in the units of the bin `top`
  uint64_t low;       // in those of the bin kNearExponents below it
  uint32_t left_out;  // not zero if some other value is not
};

// The exact sum of the squares of the values near the exponent `top`, which must all be normal.
OPTBENCH_VECTORISED NearSquares sum_near_squares(std::span<const float> values, uint32_t top) {
  constexpr uint64_t kLowBits = 2 * uint64_t{kNearExponents};
  uint64_t high = 0;
  uint64_t low = 0;
  uint32_t left_out = 0;
  for (const float value : values) {
    const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7FFFFFFF;
    const uint32_t below = top - (magnitude >> 23);
    const uint32_t far = below > kNearExponents ? ~uint32_t{0} : 0;
    const uint32_t significand = ((magnitude & 0x7FFFFF) | 0x800000) & ~far;
    const uint64_t square = uint64_t{significand} * significand;
    const uint64_t shift = (2 * below) & ~far;
    high += square >> shift;
    low += (square << (kLowBits - shift)) & ((uint64_t{1} << kLowBits) - 1);
    left_out |= magnitude & far;
  }
  return {high, low, left_out};
}

}  // namespace

void SumOfSquares::add_one(float value) {
  const size_t exponent = exponent_of(value);
  const uint64_t fraction = std::bit_cast<uint32_t>(value) & 0x7FFFFF;
  if (exponent == kNonFinite) {
    bins_[kNonFinite] += fraction == 0 ? Wide{1} : Wide{1} << 64;
    return;
  }
  // value = significand * 2^(exponent - 150), which holds for a doubled subnormal too.
  const uint64_t significand = exponent == 0 ? 2 * fraction : fraction + (1 << 23);
  const uint64_t square = significand * significand;
  bins_[exponent] += square;
}

void SumOfSquares::add(std::span<const float> values) {
  for (size_t done = 0; done < values.size(); done += kMostSquaresAtOnce) {
    const auto part = values.subspan(done, std::min(kMostSquaresAtOnce, values.size() - done));
    const uint32_t top = largest_exponent(part);
    uint32_t least_added = kNonFinite + 1;
    if (top > kNearExponents && top != kNonFinite) {
      least_added = top - kNearExponents;
      const NearSquares near = sum_near_squares(part, top);
      bins_[top] += near.high;
      bins_[least_added] += near.low;
      if (near.left_out == 0) continue;
    }
    for (const float value : part) {
      if (exponent_of(value) < least_added) add_one(value);
    }
  }
}

void SumOfSquares::add(const SumOfSquares& other) {
  for (size_t bin = 0; bin < bins_.size(); ++bin) bins_[bin] += other.bins_[bin];
}

double SumOfSquares::rounded() const {
  if (bins_[kNonFinite] >> 64 != 0) return std::numeric_limits<double>::quiet_NaN();
  if (bins_[kNonFinite] != 0) return std::numeric_limits<double>::infinity();
  Binary total;
  Wide carry = 0;
  for (size_t bit = 0; bit < total.size(); ++bit) {
    if (bit % 2 == 0 && bit / 2 < kNonFinite) carry += bins_[bit / 2];
    total[bit] = carry % 2 == 1;
    carry /= 2;
  }
  return nearest_double(total);
}

float gradient_norm(const SumOfSquares& sum, double loss_scale) {
  return static_cast<float>(std::sqrt(sum.rounded()) / loss_scale);
}

float gradient_scale(float norm, double max_norm, double loss_scale) {
  const bool clips = max_norm > 0 && std::isfinite(norm);
  const double clip = clips ? std::min(1.0, max_norm / (static_cast<double>(norm) + 1e-6)) : 1.0;
  return static_cast<float>(clip / loss_scale);
}

}  // namespace optbench::reference
