// A recipe's model and layout are a cluster's. This puts in their place what the command can hold.
#pragma once

#include "lib/import/draft.h"
#include "lib/import/imported_recipe.h"

namespace optbench::suite {

void fit_draft(RecipeUse use, Draft& draft);

}  // namespace optbench::suite
