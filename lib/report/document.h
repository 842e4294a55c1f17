// A report as JSON. Everything after a run, from merging to the HTML page, starts from one.
#pragma once

#include <cmath>
#include <nlohmann/json.hpp>

namespace optbench::report {

using Document = nlohmann::ordered_json;

inline constexpr int kReportVersion = 1;

// JSON has no way to write a number that is not finite.
inline Document number(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  return value;
}

inline double number_in(const Document& value) {
  if (value == "nan") return NAN;
  if (value == "inf" || value == "-inf") return value == "inf" ? HUGE_VAL : -HUGE_VAL;
  return value.get<double>();
}

inline Document text_or_null(const std::string& text) {
  return text.empty() ? Document() : Document(text);
}

// The value at `key`, or null if the object has none.
inline const Document& member(const Document& object, const char* key) {
  static const Document null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

// The text at `key`, or empty if that is null or missing.
inline std::string text_in(const Document& object, const char* key) {
  return member(object, key).is_null() ? "" : member(object, key).get<std::string>();
}

}  // namespace optbench::report
