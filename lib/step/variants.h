// Deliberate departures from the usual formula, which pass only where they are declared.
#pragma once

#include <string>
#include <vector>

#include "lib/core/precision.h"
#include "lib/reference/update_rules.h"

namespace optbench::subject {

struct Variants {
  bool tensorflow_eps = false;  // eps is added before the second moment's correction
  bool unscaled_decay = false;  // a decoupled decay is not multiplied by the lr
  bool no_bias_correction = false;
  bool ties_away = false;  // a parameter rounds from its master with ties away from zero

  // Turns on the variant of that name. Throws InputError, which lists the choices.
  void declare(const std::string& name);
  // The usual formula's settings that give the same update.
  reference::Update applied_to(reference::Update update) const;
  // Under ties_away, treats the master as a remainder, whose parameter rounds that way.
  void apply_to(Storage& storage) const;
  std::vector<std::string> declared() const;
};

// Parses the values of --variant, each a list of names with commas. Throws InputError.
Variants variants_named(const std::vector<std::string>& lists);
std::vector<std::string> variant_names();

}  // namespace optbench::subject
