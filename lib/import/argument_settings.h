// The settings on a command line.
#pragma once

#include <string>
#include <vector>

#include "lib/import/settings.h"
#include "lib/import/shell/script.h"

namespace optbench::suite {

// Whether it is a flag that tells Megatron's command line from another program's.
bool is_megatron_flag(const std::string& word);

// Throws Unresolved for a word that is not known and may hold any flag. One that is taken for the
// value of a flag with no bearing on the optimizer gets a note.
void add_arguments(const std::vector<shell::Argument>& arguments, Settings& settings,
                   std::vector<std::string>& notes);

}  // namespace optbench::suite
