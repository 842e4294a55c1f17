// The settings in a YAML or JSON document.
#pragma once

#include "lib/core/io/json.h"
#include "lib/import/settings.h"

namespace optbench::importer {

// Keys are joined with dots, a list's entries are numbered from 0, and a list of one is its entry.
// OmegaConf's ${other.key} is followed; what only the framework can fill in is marked unknown.
void add_nested(const Json& root, Answers& answers, Settings& settings);

}  // namespace optbench::importer
