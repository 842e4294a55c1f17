// Turns the flags on a training job's command line into Settings.
#pragma once

#include <string>
#include <vector>

#include "lib/import/settings.h"
#include "lib/import/shell/script.h"

namespace optbench::importer {

// Whether the word is a flag that tells a training command from a script's other commands.
bool is_training_flag(const std::string& word);

// Throws Unresolved for an unknown word, such as an unset $EXTRA, that may hold any flag. If such a
// word follows a flag that has no bearing on the optimizer, it is taken for its value, with a note.
// If the arguments are in their command's order, the last value of a flag wins, as in argparse.
void add_arguments(const std::vector<shell::Argument>& arguments, bool is_ordered,
                   Settings& settings, std::vector<std::string>& notes);

}  // namespace optbench::importer
