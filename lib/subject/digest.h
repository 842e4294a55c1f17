// A hash of a subject's whole state, which reports and baselines compare.
#pragma once

#include <string>

#include "lib/subject/subject.h"

namespace optbench::subject {

// XXH3-128, in hex, of each tensor's slots in turn, as little-endian fp32 with NaN as 0x7FC00000.
std::string state_digest(const StateReader& subject, const RunLayout& layout);

}  // namespace optbench::subject
