#pragma once

#include <memory>
#include <optional>

#include "lib/verify/check.h"

namespace optbench::verify {

// Records a trained workload's loss beside the unquantised run's. With a limit, `convergence`: the
// gap between their final losses is at most that share of what the unquantised run gained.
std::unique_ptr<Check> make_convergence_check(const RunLayout& layout,
                                              std::optional<double> max_loss_gap);

}  // namespace optbench::verify
