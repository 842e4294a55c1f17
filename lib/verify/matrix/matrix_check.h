#pragma once

#include "lib/verify/verifier.h"

namespace optbench::verify {

// `step` for the weights of a rule that transforms whole matrices. It must come after the check of
// the elements, to whose result it adds.
MakeCheck add_matrix_check;

}  // namespace optbench::verify
