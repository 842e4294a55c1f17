#include "lib/core/loss_scaling.h"

#include <fmt/format.h>

#include "lib/core/errors.h"

namespace optbench {

void validate(const LossScaling& scaling) {
  for (const double scale : {scaling.scale, scaling.min_scale}) {
    if (scale >= 1 / kMaxLossScale && scale <= kMaxLossScale) continue;
    throw InputError(fmt::format("a loss scale must be from 2^-126 to 2^126, not {}", scale));
  }
  if (scaling.dynamic && scaling.min_scale > scaling.scale)
    throw InputError("the least loss scale must not exceed the initial one");
  if (scaling.window < 1 || scaling.hysteresis < 1)
    throw InputError("the loss scale's window and hysteresis must be at least 1");
}

}  // namespace optbench
