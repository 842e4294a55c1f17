// Where two recorded runs first part, and why.
#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/step/trace/trace.h"
#include "lib/verify/findings.h"

namespace optbench::verify {

struct TraceDifference {
  enum class Kind : uint8_t { none, inputs, rounding, mathematics };

  Kind kind = Kind::none;
  int64_t steps = 0;  // how many were compared, up to the first difference
  int64_t compared = 0;
  bool is_complete = false;      // every tensor and rank of the shared steps was compared
  std::optional<Failure> first;  // `expected` is the first trace's value
  std::string explanation;
  std::vector<std::string> warnings;  // about what could not be compared, or comes later
};

std::string_view name_of(TraceDifference::Kind kind);

// Compares the steps and logical elements that both traces hold, whatever their layouts.
TraceDifference diff_traces(const subject::Trace& first, const subject::Trace& second,
                            ThreadPool& pool);

}  // namespace optbench::verify
