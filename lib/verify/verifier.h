// Puts a source's steps through the checks that apply to it.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "lib/verify/check.h"

namespace optbench::verify {

// In the order that reports list them.
const std::vector<std::string>& check_names();

struct CheckSelection {
  std::set<std::string> names;
  double max_drift = 0;
};

// Host memory that the selected checks hold for each element of the model.
int bytes_per_element(const CheckSelection& selection, const Storage& storage);

// `fp32` is left out where the formats are not meant to equal FP32. It and `drift` need a source
// that knows the unnarrowed gradients. `others` see each step after the checks.
Findings verify(subject::StepSource& source, const CheckSelection& selection,
                const std::vector<subject::StepObserver*>& others = {});

}  // namespace optbench::verify
