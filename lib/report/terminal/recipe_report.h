// What --from took and what it ignored.
#pragma once

#include <string>

#include "lib/report/document.h"
#include "lib/suite/selection.h"

namespace optbench::report {

// The lines that a command prints first. Empty without --from.
std::string recipe_text(const suite::Selection& selection);
// Adds the same facts to a report or a plan, under the key "from". Does nothing without --from.
void add_recipe(const suite::Selection& selection, Document& into);

}  // namespace optbench::report
