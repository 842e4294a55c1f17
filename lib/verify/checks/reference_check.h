#pragma once

#include <memory>

#include "lib/verify/mismatches.h"
#include "lib/verify/param_cast.h"

namespace optbench::verify {

// `reference`: the first state is the reference's, and so is each step from the state before it.
// By induction, the subject equals the reference at every step. `mismatches` gets what differs,
// whether or not it `reports` a result of its own.
std::unique_ptr<Check> make_reference_check(const RunLayout& layout, ParamCast& cast,
                                            Mismatches& mismatches, bool reports);

}  // namespace optbench::verify
