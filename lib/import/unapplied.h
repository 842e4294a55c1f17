// Sorts the keys that a framework's reader did not look up: a key either has no bearing on the
// optimizer, or is *unapplied*, and then leaves the run with no verdict until the user overrides or
// allows it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/suite/imported_recipe.h"

namespace re2 {
class RE2;
}  // namespace re2

namespace optbench::importer {

class Draft;

using Effect = suite::UnappliedSetting::Effect;
inline constexpr std::optional<Effect> kHarmless = std::nullopt;

// One row of a framework's table. The first row that matches a key decides it.
class KeyRule {
 public:
  // `keys` is a regex for one or more whole parts of a dotted key, in plain spelling. `flag` is the
  // axis that stands in for those keys, if there is one. `usual` is a regex for the values that
  // change nothing; without it, those are false, 0, none and infinity. Null never changes anything.
  KeyRule(const std::string& keys, std::optional<Effect> changes, std::string flag = "",
          const std::string& usual = "");

  // The length of the key up to the end of the matching parts; none if the row does not match.
  std::optional<size_t> match(const std::string& key) const;
  bool is_usual(const std::string& value) const;

  std::optional<Effect> effect;
  std::string axis;

 private:
  std::shared_ptr<const re2::RE2> keys_;
  std::shared_ptr<const re2::RE2> usual_;
};

using KeyRules = std::vector<KeyRule>;

// As "it changes the schedule".
std::string reason_of(Effect effect);

// Adds the draft's unapplied keys to it. A key that none of its `key_rules` matches is unapplied if
// its name speaks of an optimizer, since forks and later releases add such keys.
void find_unapplied(Draft& draft);

// Marks the settings that the user names with --allow. Throws InputError for a name of none.
void allow_unapplied(const std::vector<std::string>& names, Draft& draft);

}  // namespace optbench::importer
