// One thing that a case can vary. The table of them drives flags, suite files, ids and the docs.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "lib/suite/case_config.h"

namespace optbench::suite {

// How a report writes a value. A `number` may also be a word such as "auto".
enum class ValueType : uint8_t { text, number, boolean };

// What an axis takes, and where in a CaseConfig it goes.
struct Domain {
  ValueType type = ValueType::text;
  std::string description;
  // The one spelling of a value. Throws InputError, with the choices.
  std::function<std::string(const std::string&)> canonical;
  std::function<void(CaseConfig&, const std::string&)> apply;
  // The words among its values.
  std::vector<std::string> choices = {};
  // False where a list is one value, a set.
  bool multiplies = true;
};

struct Axis {
  std::string name;   // the suite key
  std::string label;  // heads a column
  std::string fallback;
  std::string help;  // its first clause, up to any semicolon, is also its column's legend
  Domain domain;
  // False in a case that ignores the axis, so that setting it there draws a warning.
  std::function<bool(const CaseConfig&)> matters = nullptr;
  std::vector<std::string> aliases = {};
  // A shorthand has no value of its own: it gives one to each of these axes.
  std::vector<std::string> sets = {};
  std::string section = {};

  // The axes that get its value: those of a shorthand, or else itself.
  std::vector<std::string> targets() const { return sets.empty() ? std::vector{name} : sets; }
};

// The section with the settings of the rules that have no kernel. They are many and seldom used, so
// a report has only those of its case's rule.
inline constexpr const char* kSubjectRules = "Rules that only a subject runs";

const std::vector<Axis>& axes();

// By name or alias, in any case, with - or _. Null if there is none.
const Axis* find_axis(const std::string& name);
std::vector<std::string> axis_names();

std::string flag_of(const std::string& name);

// Canonical values, by axis name.
using AxisLists = std::map<std::string, std::vector<std::string>>;
using AxisValues = std::map<std::string, std::string>;

inline constexpr size_t kMaxCases = 100'000;

// Each item may be a comma list. Throws InputError.
std::vector<std::string> parse_values(const Axis& axis, const std::vector<std::string>& items);

}  // namespace optbench::suite
