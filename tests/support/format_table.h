// A narrow format as the sorted list of its values, built from its definition. Rounding is a
// search in that list, so it shares no method with the kernels or the reference.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "lib/core/dtype.h"

namespace optbench::test {

// The bits of a value, with one pattern for every NaN.
inline uint32_t bits_by_class(float value) {
  return std::isnan(value) ? 0x7FC00000 : std::bit_cast<uint32_t>(value);
}

// The index of the first difference, or -1.
inline int64_t first_difference(const std::vector<float>& a, const std::vector<float>& b) {
  const auto [at, other] =
      std::mismatch(a.begin(), a.end(), b.begin(), b.end(),
                    [](float x, float y) { return bits_by_class(x) == bits_by_class(y); });
  return at == a.end() && other == b.end() ? -1 : at - a.begin();
}

class FormatTable {
 public:
  explicit FormatTable(DType dtype) : saturates_(dtype == DType::fp8) {
    const int exponent_bits = dtype == DType::bf16 ? 8 : (saturates_ ? 4 : 5);
    const int mantissa_bits = (saturates_ ? 7 : 15) - exponent_bits;
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const int unit = 1 << mantissa_bits;
    sign_ = 1U << (exponent_bits + mantissa_bits);
    // With infinities, the last entry is the value that infinity's code would otherwise have.
    const int last = static_cast<int>(sign_) - (saturates_ ? 2 : unit);
    for (int code = 0; code <= last; ++code) {
      const int exponent = code / unit;
      values_.push_back(std::ldexp(code % unit + (exponent > 0 ? unit : 0),
                                   std::max(exponent, 1) - bias - mantissa_bits));
    }
  }

  uint32_t code_count() const { return 2 * sign_; }

  float decode(uint32_t code) const {
    const size_t index = code % sign_;
    if (index >= values_.size()) return std::numeric_limits<float>::quiet_NaN();
    const bool infinite = !saturates_ && index + 1 == values_.size();
    const float magnitude =
        infinite ? std::numeric_limits<float>::infinity() : static_cast<float>(values_[index]);
    return code < sign_ ? magnitude : -magnitude;
  }

  float nearest(float value) const {
    return choose(value, [](double fraction, size_t lower) {
      return fraction > 0.5 || (fraction == 0.5 && lower % 2 == 1);
    });
  }

  float stochastic(float value, uint32_t draw) const {
    return choose(value, [=](double fraction, size_t) { return fraction >= 1 - draw * 0x1p-16; });
  }

  // Every value and every midpoint, with the fp32 neighbours of each, in both signs; then the
  // ends of fp32's range.
  std::vector<float> boundaries() const {
    using Limits = std::numeric_limits<float>;
    std::vector<float> points{Limits::max(),
                              Limits::infinity(),
                              Limits::quiet_NaN(),
                              std::bit_cast<float>(0x7FFFFFFF),
                              std::bit_cast<float>(0x7F800001),
                              464,
                              465,
                              480,
                              65536,
                              1e30F};
    for (size_t index = 0; index + 1 < values_.size(); ++index) {
      for (const double exact : {values_[index], (values_[index] + values_[index + 1]) / 2}) {
        const auto point = static_cast<float>(exact);
        points.insert(points.end(), {std::nextafter(point, 0.0F), point,
                                     std::nextafter(point, Limits::infinity())});
      }
    }
    for (size_t index = 0, count = points.size(); index < count; ++index)
      points.push_back(-points[index]);
    return points;
  }

 private:
  template <class GoesUp>
  float choose(float value, GoesUp goes_up) const {
    if (std::isnan(value)) return value;
    const double magnitude = std::fabs(value);
    auto index = static_cast<size_t>(std::upper_bound(values_.begin(), values_.end(), magnitude) -
                                     values_.begin()) -
                 1;
    if (index + 1 < values_.size() &&
        goes_up((magnitude - values_[index]) / (values_[index + 1] - values_[index]), index))
      ++index;
    return std::copysign(decode(static_cast<uint32_t>(index)), value);
  }

  bool saturates_;
  uint32_t sign_;
  std::vector<double> values_;
};

}  // namespace optbench::test
