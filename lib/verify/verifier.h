// Puts a source's steps through the checks that apply to it.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "lib/verify/check.h"
#include "lib/verify/check_table.h"

namespace optbench::verify {

struct CheckSelection {
  std::set<std::string> names;
  double max_drift = 0;
  std::optional<double> max_loss_gap = std::nullopt;
};

// Host memory that the selected checks hold for each element of the model.
int bytes_per_element(const CheckSelection& selection, const Storage& storage);

// A check is left out where it does not apply: `fp32` to lossy formats, `loss` with no loss,
// `resume` with no checkpoint. `fp32` and `drift` need a source that knows the unnarrowed
// gradients. `others` see each step after the checks. `extra` checks, which need more than
// steps, are run with the rest.
Findings verify(subject::StepSource& source, const CheckSelection& selection,
                const std::vector<subject::StepObserver*>& others = {},
                std::vector<std::unique_ptr<Check>> extra = {});

}  // namespace optbench::verify
