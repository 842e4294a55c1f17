// Range checks that throw InputError with the value's name.
#pragma once

#include <fmt/format.h>

#include <cmath>
#include <string_view>

#include "lib/core/errors.h"

namespace optbench {

inline void require_non_negative(std::string_view name, double value) {
  if (!std::isfinite(value) || value < 0)
    throw InputError(fmt::format("{} must be finite and at least 0, not {}", name, value));
}

inline void require_fraction(std::string_view name, double value) {
  if (std::isnan(value) || value < 0 || value >= 1)
    throw InputError(fmt::format("{} must be at least 0 and below 1, not {}", name, value));
}

}  // namespace optbench
