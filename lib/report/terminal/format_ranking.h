// The formats that a trace was replayed under, by their bytes and their update errors.
#pragma once

#include "lib/run/case_result.h"

namespace optbench::report {

struct FormatRanking {
  struct Entry {
    const run::CaseResult* result;
    std::string label;  // the axes that set it apart
    double update_error;
    bool is_safe;
  };
  // Cheapest first; among equals, the most accurate.
  using Entries = std::vector<Entry>;

  std::string trace;
  Entries overall;
  std::vector<std::pair<std::string, Entries>> tensors;
};

// One for each trace that was replayed in more than one way.
std::vector<FormatRanking> format_rankings(const std::vector<run::CaseResult>& results);

std::string ranking_text(const FormatRanking& ranking);

}  // namespace optbench::report
