// Whether two runs whose bits differ are one job all the same, as under another layout or
// accumulation count. The limits are empirical; docs/reference/evidence.md has their error rates.
#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/verify/diff/trace_pair.h"
#include "lib/verify/findings.h"

namespace optbench::verify {

struct Equivalence {
  enum class Verdict : uint8_t { equivalent, different, undecided };

  // One step's distance between the gradients, and its limit, as shares of their norm.
  struct Step {
    int64_t step = 0;
    double distance = 0;
    double limit = 0;
  };

  Verdict verdict = Verdict::equivalent;
  std::string finding;           // what differs, or why that cannot be told
  std::optional<double> factor;  // the second's gradient over the first's, if that is the finding
  std::vector<std::string> tensors;  // those that differ in some other way, the worst first
  std::vector<Step> steps;           // up to the one that decided
  std::set<std::string> unpaired;    // tensors that some step could not compare
  std::vector<std::string> warnings;
};

// `checks` are what `check` finds in each trace.
Equivalence judge_equivalence(const TracePair& traces, const std::array<Findings, 2>& checks,
                              ThreadPool& pool);

}  // namespace optbench::verify
