// A *draft* is the axis values that a recipe's settings come to, before flags override any. A value
// in it may be unresolved, which is an error only if no flag then gives that axis.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lib/core/text.h"
#include "lib/import/settings.h"
#include "lib/import/unapplied.h"
#include "lib/suite/axes/axis.h"

namespace optbench::importer {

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
  Draft(Settings& source, const suite::AxisLists& flags) : settings(source), flags_(flags) {}

  // Adds an axis's value. `derive` returns none where the axis does not apply, and what it throws
  // becomes the value's `problem`.
  void take(const std::string& axis, const std::function<MaybeText()>& derive);
  // Adds an axis's value from the recipe's field of the same name, unless `applies` says no.
  void take_field(const std::string& axis, const MaybeText& fallback = std::nullopt,
                  const std::function<bool()>& applies = nullptr);
  // Adds the rule that `derive` names. One that is not among `readable` is a problem, since the
  // framework's keys and defaults for it may not be those of optbench's rule of that name.
  void take_rule(const std::vector<std::string>& readable,
                 const std::function<std::string()>& derive);
  // Adds the number of ranks, if the recipe gives the first of these two fields.
  void take_world(const std::string& per_node, const std::string& nodes);

  // Records a setting that is not applied. Flags for all of `axes` take its place.
  void leave(const std::string& key, Effect effect, const std::string& reason,
             std::vector<std::string> axes = {});
  // Leaves a field's key unapplied, if the recipe turns the field on.
  void leave_if_on(const std::string& field, Effect effect, const std::string& axis = "");
  // The same, if the recipe gives the field any value but that one.
  void leave_unless(const std::string& field, const std::string& usual, Effect effect,
                    const std::string& axis = "");
  // Warns that a framework's way to shard the weights or gradients too is not reproduced. It does
  // not change the optimizer's arithmetic.
  void note_only_state_is_sharded(const std::string& method);

  bool is_flagged(const std::string& axis) const;
  // An axis's value, for deriving others: its flag's single value, or else the recipe's. Throws
  // Unresolved.
  std::string value_of(const std::string& axis) const;
  // Whether that is known to be the optimizer's rule, or Muon's for its other tensors.
  bool uses(const std::string& rule) const;
  // The least common multiple of a flag's counts, or the recipe's count; 0 if that is not known.
  int64_t size_of(const std::string& axis) const;
  DraftValue* find(const std::string& axis);
  // The axis's value as a whole number; 0 if it is a word. Throws Unresolved.
  int64_t count_of(const std::string& axis) const;
  // The smallest of a flag's counts; none if there is no flag, or it has a word.
  std::optional<uint64_t> least_flagged(const std::string& axis) const;
  // Takes an axis's value out, and counts its keys as replaced.
  void drop(const std::string& axis);

  Settings& settings;
  std::vector<DraftValue> values;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;  // added to each case
  // Key prefixes, such as "fp16.", under which an unknown key is an error.
  std::vector<std::string> closed_sections;
  std::vector<const KeyRules*> key_rules;  // for the keys that are not looked up, in this order
  std::vector<suite::UnappliedSetting> unapplied;
  std::vector<std::filesystem::path> inputs;  // the recipe's file, then those that it refers to

 private:
  const suite::AxisLists& flags_;
};

// What a framework gives a number that every optimizer of the rule has; none for any other field.
inline MaybeText default_in(const std::string& framework, const FieldSpec& field) {
  if (!field.is_required || field.range == FieldSpec::Range::flag) return std::nullopt;
  const auto own = field.defaults_in.find(framework);
  return field.text_of(own == field.defaults_in.end() ? field.fallback : own->second);
}

template <class Number>
MaybeText text_of(const std::optional<Number>& number) {
  return number ? MaybeText(number_text(static_cast<double>(*number))) : std::nullopt;
}

}  // namespace optbench::importer
