// The regression gate. docs/reference/reports.md gives its rules.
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
  std::string id;     // the case's; empty for a difference of the whole report
  std::string text;
  std::string repro;
};

struct Comparison {
  std::string baseline;
  GateLimits limits;
  std::vector<Difference> differences;  // the gravest last
  int64_t cases = 0;                    // how many were compared, like the next two
  int64_t digests = 0;
  int64_t timings = 0;

  int64_t count(Verdict verdict) const;
  run::ExitStatus exit_status() const;
};

Comparison compare_reports(const SavedReport& baseline, const SavedReport& fresh,
                           const GateLimits& limits);

Document comparison_json(const Comparison& comparison);
// Reads back the `comparison` of a SavedReport, whose constructor has validated it.
Comparison comparison_in(const Document& saved);

}  // namespace optbench::report
