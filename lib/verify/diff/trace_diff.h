// Where two recorded runs first part, and why.
#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/step/trace/trace.h"
#include "lib/verify/diff/equivalence.h"
#include "lib/verify/findings.h"

namespace optbench::verify {

struct TraceDifference {
  enum class Kind : uint8_t { none, inputs, rounding, mathematics };
  enum class Verdict : uint8_t { same, equivalent, different, undecided };

  Verdict verdict() const;

  Kind kind = Kind::none;  // of the first bit that differs
  int64_t steps = 0;       // how many were compared, up to the first difference
  int64_t compared = 0;
  bool is_complete = false;      // every tensor and rank of the shared steps was compared
  std::optional<Failure> first;  // `expected` is the first trace's value
  std::string explanation;
  // Empty if no bit differs, or if the first that does rules equivalence out.
  std::optional<Equivalence> equivalence;
  std::vector<std::string> warnings;  // about what could not be compared, or comes later
};

std::string_view name_of(TraceDifference::Kind kind);
std::string_view name_of(TraceDifference::Verdict verdict);

// Compares the steps and logical elements that both traces hold, whatever their layouts.
TraceDifference diff_traces(const subject::Trace& first, const subject::Trace& second,
                            ThreadPool& pool);

}  // namespace optbench::verify
