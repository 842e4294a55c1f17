// What `advise` prints and writes.
#pragma once

#include <optional>
#include <string>

#include "lib/advise/advice.h"

namespace optbench::report {

// In both, `advice` is empty if no tensor's rule is known.
std::string advice_text(const advise::Job& job, const std::optional<advise::Advice>& advice);
// The selection gives only the recipe.
std::string advice_json(const advise::Job& job, const std::optional<advise::Advice>& advice,
                        const suite::Selection& selection);

}  // namespace optbench::report
