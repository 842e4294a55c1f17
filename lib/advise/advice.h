// Finds the cheapest formats whose update error is within the limit, with a margin, in every family
// of a job's tensors. docs/reference/advise.md describes the method.
#pragma once

#include "lib/advise/candidates.h"

namespace optbench::advise {

// The cheapest safe formats among those that one framework has.
struct Offer {
  std::string framework;
  std::optional<size_t> candidate;  // empty if it has none that is safe
  std::string text;                 // what to type, or else why there is nothing to type
};

struct Advice {
  std::vector<Candidate> candidates;
  size_t chosen = 0;
  std::vector<Offer> offers;
  double allowed_error = 0;
  int64_t probe_elements = 0;  // of the largest probe; 0 if no lossy format was tried
  // The state of the fullest rank of the job's layout.
  size_t present_bytes = 0;
  size_t chosen_bytes = 0;
};

// The job must have families. The result does not depend on the number of threads.
Advice advice_for(const Job& job);

}  // namespace optbench::advise
