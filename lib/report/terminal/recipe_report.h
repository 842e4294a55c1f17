// What --from took and what it ignored.
#pragma once

#include <string>

#include "lib/report/document.h"
#include "lib/suite/selection.h"

namespace optbench::report {

// Empty without --from.
std::string recipe_text(const suite::Selection& selection);
void add_recipe(const suite::Selection& selection, Document& into);

}  // namespace optbench::report
