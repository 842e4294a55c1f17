// What a result's checks covered and what they did not, in words.
#pragma once

#include <string>
#include <vector>

#include "lib/run/case_result.h"

namespace optbench::run {

struct Scope {
  std::vector<std::string> checked;
  std::vector<std::string> unchecked;  // each as "what (why)"
};

Scope scope_of(const CaseResult& result);

// What any of the cases covered, and what any did not. An item that only some of them left
// unchecked says how many those are.
Scope scope_of(const std::vector<CaseResult>& results);

}  // namespace optbench::run
