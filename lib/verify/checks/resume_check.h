#pragma once

#include <memory>

#include "lib/verify/check.h"

namespace optbench::verify {

inline constexpr const char* kResumeSawNoUpdate =
    "resume saw no update: every step after the checkpoint was skipped";

// `resume`: a fresh optimizer that loaded a checkpoint goes on exactly as the one that saved it.
std::unique_ptr<Check> make_resume_check(const RunLayout& layout);

}  // namespace optbench::verify
