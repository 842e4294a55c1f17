// The axis values that a recipe's settings come to, each with the keys behind it.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lib/core/text.h"
#include "lib/import/settings.h"
#include "lib/suite/axes/axis.h"

namespace optbench::suite {

using MaybeText = std::optional<std::string>;

struct DraftValue {
  std::string axis;
  std::string value;
  std::vector<std::string> keys;  // none for the framework's default
  std::optional<Unresolved> problem = std::nullopt;
  bool is_stand_in = false;
};

class Draft {
 public:
  Draft(Settings& source, const AxisLists& flags) : settings(source), flags_(flags) {}

  // `derive` gives none where the axis does not apply. What it throws is kept for later.
  void take(const std::string& axis, const std::function<MaybeText()>& derive);
  // The field of the same name.
  void take_field(const std::string& axis, const MaybeText& fallback = std::nullopt);
  // It changes the real optimizer, and has no counterpart.
  void warn_if_on(const std::string& field);

  bool is_flagged(const std::string& axis) const;
  // What other axes should go by: a flag's one value, or else the recipe's. Throws Unresolved.
  std::string value_of(const std::string& axis) const;
  // The least common multiple of a flag's counts, or the recipe's count; 0 if that is not known.
  int64_t size_of(const std::string& axis) const;
  DraftValue* find(const std::string& axis);
  void drop(const std::string& axis);

  Settings& settings;
  std::vector<DraftValue> values;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;         // for each case
  std::vector<std::string> closed_sections;  // in which every key is known

 private:
  const AxisLists& flags_;
};

template <class Number>
MaybeText text_of(const std::optional<Number>& number) {
  return number ? MaybeText(number_text(static_cast<double>(*number))) : std::nullopt;
}

}  // namespace optbench::suite
