// Turns the flags on a training job's command line into Settings.
#pragma once

#include <string>
#include <vector>

#include "lib/import/settings.h"
#include "lib/import/shell/script.h"

namespace optbench::importer {

// Whether the word is a flag that tells Megatron's command line from another program's.
bool is_megatron_flag(const std::string& word);

// Throws Unresolved for an unknown word, such as an unset $EXTRA, that may hold any flag. If such a
// word follows a flag that has no bearing on the optimizer, it is taken for its value, with a note.
void add_arguments(const std::vector<shell::Argument>& arguments, Settings& settings,
                   std::vector<std::string>& notes);

}  // namespace optbench::importer
