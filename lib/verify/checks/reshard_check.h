#pragma once

#include "lib/verify/verifier.h"

namespace optbench::verify {

inline constexpr const char* kResumeSawNoUpdate =
    "resume saw no update: every step after the checkpoint was skipped";

// `resume` over ranks: halfway, a copy is loaded and goes on beside the subject. Their logical
// states are compared then, and at the end.
std::unique_ptr<Check> make_reshard_check(const LiveRanks& ranks);

}  // namespace optbench::verify
