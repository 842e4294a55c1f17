// Suites, built in or read from a file. docs/reference/suites.md describes the format.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/suite/axes/axis.h"

namespace optbench::suite {

struct ExpectedFailure {
  std::string check;
  std::string reason;
  AxisLists when;  // applies to a case that has one of the listed values on each of these axes
  bool may_pass = false;  // the value is so near its limit that another seed can pass
};

struct Suite {
  std::string name;
  std::string description;
  std::filesystem::path file;       // empty for a built-in suite
  AxisLists shared;                 // the axes at the top level of the file
  std::vector<AxisLists> products;  // the entries of "cases", each overriding `shared`; never empty
  std::vector<ExpectedFailure> expected_failures;
};

struct BuiltInSuite {
  std::string_view name;
  std::string_view text;
};

// The files in suites/, compiled in.
std::span<const BuiltInSuite> built_in_suites();

// Loads a built-in suite by name, or else a file. Throws InputError, naming the file and the key.
Suite load_suite(const std::string& name_or_path);

}  // namespace optbench::suite
