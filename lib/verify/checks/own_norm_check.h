#pragma once

#include <memory>

#include "lib/verify/check.h"

namespace optbench::verify {

// `grad_norm` at every step of a subject that sums its own norm. It gives no result if the subject
// reports no norm.
std::unique_ptr<Check> make_own_norm_check(const RunLayout& layout);

}  // namespace optbench::verify
