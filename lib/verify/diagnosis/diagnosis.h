#pragma once

#include <string>

#include "lib/verify/diagnosis/evidence.h"

namespace optbench::verify {

// Why the step check failed, or kNoKnownCause. A cause is named only if it accounts for every value
// of the failing slices that it is tried on.
std::string diagnose(const Evidence& evidence);

}  // namespace optbench::verify
