// The regression gate. docs/ci.md gives its rules.
#pragma once

#include "lib/report/saved_report.h"

namespace optbench::report {

struct GateLimits {
  double max_slowdown = 0.05;
  bool allows_bit_changes = false;
};

enum class Verdict : uint8_t { note, inconclusive, regression };

std::string_view name_of(Verdict verdict);

struct Difference {
  Verdict verdict;
  std::string topic;  // failure, digest, drift, memory, coverage or speed
  std::string id;     // empty if it is of the whole report
  std::string text;
  std::string repro;
};

struct Comparison {
  std::string baseline;
  GateLimits limits;
  std::vector<Difference> differences;  // the gravest last
  int64_t cases = 0;                    // that both have
  int64_t digests = 0;
  int64_t timings = 0;

  int64_t count(Verdict verdict) const;
  suite::ExitStatus exit_status() const;
};

Comparison compare_reports(const SavedReport& baseline, const SavedReport& fresh,
                           const GateLimits& limits);

Document comparison_json(const Comparison& comparison);
// Of a SavedReport, which has checked it.
Comparison comparison_in(const Document& saved);

}  // namespace optbench::report
