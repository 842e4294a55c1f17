#include "lib/core/hyperparameters.h"

#include <fmt/format.h>

#include <cmath>
#include <string_view>

#include "lib/core/errors.h"

namespace optbench {
namespace {

void require_non_negative(std::string_view name, double value) {
  if (!std::isfinite(value) || value < 0) {
    throw InputError(fmt::format("{} must be finite and at least 0, not {}", name, value));
  }
}

void require_fraction(std::string_view name, double value) {
  if (std::isnan(value) || value < 0 || value >= 1) {
    throw InputError(fmt::format("{} must be at least 0 and below 1, not {}", name, value));
  }
}

}  // namespace

void validate(const Hyperparameters& values) {
  require_non_negative("lr", values.lr);
  require_fraction("beta1", values.beta1);
  require_fraction("beta2", values.beta2);
  require_non_negative("eps", values.eps);
  require_non_negative("weight_decay", values.weight_decay);
}

}  // namespace optbench
