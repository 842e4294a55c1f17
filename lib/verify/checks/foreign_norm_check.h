#pragma once

#include <memory>

#include "lib/verify/check.h"

namespace optbench::verify {

// `grad_norm` at every step of another optimizer. It is left out if that reports no norm.
std::unique_ptr<Check> make_foreign_norm_check(const RunLayout& layout);

}  // namespace optbench::verify
