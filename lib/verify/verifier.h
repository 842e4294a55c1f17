// Puts a source's steps through the checks that apply to it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lib/core/errors.h"
#include "lib/subject/drive/rank_run.h"
#include "lib/verify/check_table.h"
#include "lib/verify/checks/fp32_run.h"
#include "lib/verify/mismatches.h"
#include "lib/verify/param_cast.h"
#include "lib/verify/recorded_job.h"
#include "lib/verify/unrounded_step.h"

namespace optbench::verify {

// One rank of a live run, for the checks that read the optimizers as well as their steps.
struct LiveRanks {
  subject::RankRun& run;
  const subject::Holdings& holdings;
  const subject::RankSubject& subject;
  // Saves the subject and loads a fresh one, perhaps under another layout. All ranks must call it.
  std::function<std::unique_ptr<subject::RankSubject>()> make_copy;
  // Whether the copy's sums of gradients have the same order as the subject's.
  bool sums_alike = true;
};

// What the checks are given besides the steps. The defaults are for a trace's steps alone.
struct CheckInputs {
  RunFacts facts = facts_of_trace();
  const LiveRanks* ranks = nullptr;
  RecordedJob* job = nullptr;
  std::vector<subject::StepObserver*> observers = {};  // these see each step after the checks
};

// The checks of one run, and what they share. Each row of the table that applies adds its own.
class CheckSet {
 public:
  CheckSet(subject::StepSource& steps, const CheckSelection& asked, const CheckInputs& given);

  bool runs(std::string_view name) const { return check_named(name).runs(selection, inputs.facts); }
  template <class Made, class... Arguments>
  void add(Arguments&&... arguments) {
    checks_.emplace_back(adding_, std::make_unique<Made>(std::forward<Arguments>(arguments)...));
  }
  // Adds a JobCheck, if the run is a recorded job.
  template <class Made>
  void add_for_job() {
    if (inputs.job != nullptr) add<Made>(*inputs.job);
  }
  // The FP32 run is made only if a check asks for it, since it holds a copy of the state.
  const Fp32Run& fp32_run();

  // Shows every step to the checks, and gives their findings.
  Findings run();

  subject::StepSource& source;
  const RunLayout& layout;
  const CheckSelection& selection;
  const CheckInputs& inputs;
  ParamCast cast;
  UnroundedStep unrounded;
  Mismatches from_reference;  // where the state differs from the reference's

 private:
  Findings conclude(bool is_cut_short) const;

  std::unique_ptr<Fp32Run> fp32_run_;
  Question adding_ = Question::progress;  // that of the row whose checks are being added
  std::vector<std::pair<Question, std::unique_ptr<Check>>> checks_;
};

// An exception ended a live run on one rank after a check had failed. This holds only the failures,
// since a check that had passed so far has not passed.
class FailedThenEnded : public ResourceError {
 public:
  FailedThenEnded(const std::string& cause, std::vector<CheckResult> failed)
      : ResourceError(cause),
        failures(std::make_shared<std::vector<CheckResult>>(std::move(failed))) {}

  std::shared_ptr<const std::vector<CheckResult>> failures;
};

// The host memory that the checks of such a run hold for each element that is stored like this.
int bytes_per_element(const CheckSelection& selection, const RunFacts& facts,
                      const Storage& storage);

// Throws FailedThenEnded, or else whatever the source throws.
inline Findings verify(subject::StepSource& source, const CheckSelection& selection,
                       const CheckInputs& inputs = {}) {
  return CheckSet(source, selection, inputs).run();
}

}  // namespace optbench::verify
