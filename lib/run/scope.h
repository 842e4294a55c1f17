// What a result's checks covered and what they did not, in words.
#pragma once

#include <string>
#include <vector>

#include "lib/run/case_result.h"

namespace optbench::suite {

struct Scope {
  std::vector<std::string> checked;
  std::vector<std::string> unchecked;  // each as "what (why)"
};

Scope scope_of(const CaseResult& result);

// Of several cases: what any of them covered, and what any did not, with how many those are.
Scope scope_of(const std::vector<CaseResult>& results);

}  // namespace optbench::suite
