// YAML as plain data: tags are ignored, so nothing that a file names is loaded or called.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lib/core/io/json.h"

namespace optbench::importer {

// The text's one document, with aliases and merges resolved, and every scalar as a string. A key
// that repeats has its last value, and `repeats` gets a sentence on it. Throws InputError, naming
// the line.
Json parse_yaml(std::string_view text, std::vector<std::string>& repeats);

}  // namespace optbench::importer
