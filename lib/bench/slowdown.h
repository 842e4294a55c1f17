// How much slower a case is in one run than in another, on a machine whose own speed changed in
// between. slowdown.cpp gives the method.
#pragma once

#include <optional>

#include "lib/bench/timing.h"

namespace optbench::bench {

// Each is a share of the time that the baseline would have taken in the new run's place.
struct Slowdown {
  double estimate = 0;
  double at_least = 0;
  double at_most = 0;
};

// The chance that `at_least` is too high for any of `cases` cases is 5%, and so is the chance that
// this case's `at_most` is too low. Empty if there are too few samples for such bounds. Both
// timings must have a roofline.
std::optional<Slowdown> slowdown_of(const Timing& baseline, const Timing& fresh, int64_t cases);

}  // namespace optbench::bench
