// Puts a source's steps through the checks that apply to it.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "lib/core/errors.h"
#include "lib/verify/check.h"
#include "lib/verify/check_table.h"

namespace optbench::verify {

struct CheckSelection {
  std::set<std::string> names;
  double max_drift = 0;
  std::optional<double> max_loss_gap = std::nullopt;
};

// An exception ended a live run on one rank after a check had failed. It has only the failures,
// since a check that had passed so far has not passed.
class FailedThenEnded : public ResourceError {
 public:
  FailedThenEnded(const std::string& cause, std::vector<CheckResult> failed)
      : ResourceError(cause),
        failures(std::make_shared<std::vector<CheckResult>>(std::move(failed))) {}

  std::shared_ptr<const std::vector<CheckResult>> failures;
};

// Host memory that the selected checks hold for each element of the model.
int bytes_per_element(const CheckSelection& selection, const Storage& storage);

// A check is left out where it does not apply: `fp32` to lossy formats, `loss` with no loss,
// `resume` with no checkpoint. `fp32` and `drift` need a source that knows the unnarrowed
// gradients. `others` see each step after the checks. `extra` checks, which need more than
// steps, are run with the rest. It throws FailedThenEnded, or else what the source throws.
Findings verify(subject::StepSource& source, const CheckSelection& selection,
                const std::vector<subject::StepObserver*>& others = {},
                std::vector<std::unique_ptr<Check>> extra = {});

}  // namespace optbench::verify
