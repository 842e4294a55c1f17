#include "lib/reference/norm.h"

#include <algorithm>
#include <bit>
#include <bitset>
#include <cmath>
#include <cstdint>
#include <limits>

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

}  // namespace

void SumOfSquares::add(std::span<const float> values) {
  for (const float value : values) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const size_t exponent = (bits >> 23) & 0xFF;
    const uint64_t fraction = bits & 0x7FFFFF;
    if (exponent == kNonFinite) {
      bins_[kNonFinite] += fraction == 0 ? Wide{1} : Wide{1} << 64;
    } else {
      // value = significand * 2^(exponent - 150), which holds for a doubled subnormal too.
      const uint64_t significand = exponent == 0 ? 2 * fraction : fraction + (1 << 23);
      const uint64_t square = significand * significand;
      bins_[exponent] += square;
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
