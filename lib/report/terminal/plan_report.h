// What `optbench plan` prints and writes; docs/report.schema.json describes the file.
#pragma once

#include <string>
#include <vector>

#include "lib/run/layout_cost.h"
#include "lib/suite/selection.h"

namespace optbench::report {

struct PlannedCase {
  const suite::Case* test;
  run::LayoutCost cost;
};

std::string plan_text(const PlannedCase& planned);
// What the words in those tables mean.
std::string plan_legend();
std::string plan_json(const suite::Selection& selection, const std::vector<PlannedCase>& plans);

}  // namespace optbench::report
