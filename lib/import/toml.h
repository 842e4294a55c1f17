// TOML as plain data.
#pragma once

#include <string_view>

#include "lib/core/io/json.h"

namespace optbench::importer {

// The text's tables and arrays, with every scalar as a string. Throws InputError, naming the line.
Json parse_toml(std::string_view text);

}  // namespace optbench::importer
