#include "lib/verify/verifier.h"

#include <algorithm>

#include "lib/verify/drift_check.h"
#include "lib/verify/fp32_check.h"
#include "lib/verify/grad_norm_check.h"
#include "lib/verify/movement_check.h"
#include "lib/verify/reference_check.h"
#include "lib/verify/step_check.h"

namespace optbench::verify {

const std::vector<std::string>& check_names() {
  static const std::vector<std::string> names{"reference", "fp32", "step", "drift", "grad_norm"};
  return names;
}

int bytes_per_element(const CheckSelection& selection, const Storage& storage) {
  if (selection.names.contains("drift")) return Fp32Run::kBytesPerElement + kDriftBytesPerElement;
  return selection.names.contains("fp32") && should_equal_fp32(storage) ? Fp32Run::kBytesPerElement
                                                                        : 0;
}

Findings verify(subject::StepSource& source, const CheckSelection& selection,
                const std::vector<subject::StepObserver*>& others) {
  const RunLayout& layout = source.layout();
  const auto selected = [&](const char* name) { return selection.names.contains(name); };
  const bool equals_fp32 =
      selected("fp32") &&
      std::all_of(layout.tensors.begin(), layout.tensors.end(),
                  [](const auto& tensor) { return should_equal_fp32(tensor.storage); });

  std::vector<subject::StepObserver*> observers;
  std::unique_ptr<Fp32Run> fp32_run;
  if (equals_fp32 || selected("drift")) {
    fp32_run = std::make_unique<Fp32Run>(layout);
    observers.push_back(fp32_run.get());
  }
  std::vector<std::unique_ptr<Check>> checks;
  if (selected("reference")) checks.push_back(make_reference_check(layout));
  if (equals_fp32) checks.push_back(make_fp32_check(layout, *fp32_run));
  if (selected("step")) checks.push_back(make_step_check(layout));
  if (selected("drift")) checks.push_back(make_drift_check(layout, *fp32_run, selection.max_drift));
  if (selected("grad_norm")) checks.push_back(make_grad_norm_check());
  checks.push_back(make_movement_check(layout));
  for (const std::unique_ptr<Check>& check : checks) observers.push_back(check.get());
  observers.insert(observers.end(), others.begin(), others.end());

  subject::replay(source, observers);
  Findings findings;
  for (const std::unique_ptr<Check>& check : checks) check->conclude(findings);
  return findings;
}

}  // namespace optbench::verify
