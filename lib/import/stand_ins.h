// A recipe's model and layout are sized for a cluster. A *stand-in* is a smaller one that takes its
// place, so that the command fits on this machine.
#pragma once

#include <cstdint>

#include "lib/import/draft.h"

namespace optbench::importer {

// The command that the recipe is for. With `settings_only`, a suite, a trace or another subject
// chooses the model and the layout, and the recipe gives only the optimizer's settings.
enum class RecipeUse : uint8_t { run, bench, plan, settings_only };

// Keeps, shrinks or drops the draft's model and layout, as docs/reference/recipes.md describes.
// Returns whether the draft still has a layout.
bool fit_draft(RecipeUse use, Draft& draft);

}  // namespace optbench::importer
