// What to type in other optimizers to get a candidate's formats.
#pragma once

#include <span>

#include "lib/advise/candidates.h"

namespace optbench::advise {

struct Framework {
  const char* name;
  // Empty unless the framework stores the state as the candidate does, or more precisely, and
  // computes in fp32. The candidate's error would not hold for it otherwise.
  std::string (*spelling)(const Job& job, const Candidate& candidate);
};

std::span<const Framework> frameworks();

}  // namespace optbench::advise
