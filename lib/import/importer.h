// --from: reads axis values out of a training job's own script, configuration, trace or checkpoint.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/suite/selection.h"

namespace optbench::importer {

struct RecipeSource {
  std::optional<std::string> file = std::nullopt;  // from --from; its extension gives its syntax
  std::vector<std::string> answers = {};           // from --set, each as NAME=VALUE
  std::vector<std::string> allowed = {};           // from --allow, each a comma list of keys
  std::optional<std::string> framework = std::nullopt;  // from --framework
};

// The request with its `recipe` filled in, if `source` names a file. An axis that the request has a
// flag for is left to that flag. A plan keeps the recipe's full model and layout, where a run gets
// smaller ones. Throws InputError, naming each value that is needed and unknown, and how to give
// it.
suite::Request with_imported_recipe(suite::Request request, const RecipeSource& source,
                                    bool is_planned = false);

}  // namespace optbench::importer
