#pragma once

#include <cstdint>

namespace optbench {

// A constant scale, or Megatron's dynamic one: it halves once `hysteresis` overflows have come
// since it last grew, and doubles after `window` clean steps in a row.
struct LossScaling {
  double scale = 1;  // the initial scale, if `dynamic`
  bool dynamic = false;
  double min_scale = 1;
  int64_t window = 1000;
  int64_t hysteresis = 2;
};

// A scale and its reciprocal must both be normal in fp32.
inline constexpr double kMaxLossScale = 0x1p126;

// Throws InputError for a setting that is out of range.
void validate(const LossScaling& scaling);

}  // namespace optbench
