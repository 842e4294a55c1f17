// `resume`: a fresh optimizer that loaded a checkpoint goes on exactly as the one that saved it.
#include "lib/verify/checks/reshard_check.h"
#include "lib/verify/checks/trace/job_checks.h"
#include "lib/verify/mismatches.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

class ResumeCheck final : public Check {
 public:
  explicit ResumeCheck(const RunLayout& layout) : layout_(layout) {}

  void begin_step(const StepHeader& header) override {
    if (!header.resumed_report) return;
    resumed_ = true;
    updated_ = updated_ || !header.skipped;
    mismatches_.compare(header, header.report, *header.resumed_report, "resumed ");
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    if (!header.resumed_report) return;
    for (const Slot slot : kCausalOrder) {
      if (!mismatches_.compare(header, slice, slot, slice.after[slot], slice.resumed[slot],
                               "resumed "))
        continue;
      if (slot != Slot::param && slot != Slot::master) note_moment(header.iteration);
    }
  }

  void conclude(Findings& findings) const override {
    if (!resumed_) return;
    findings.checks.push_back(mismatches_.bitwise_result("resume", layout_));
    if (const std::optional<Failure>& first = findings.checks.back().failure;
        first && !first->tensor.empty())
      findings.checks.back().cause =
          first->step >= first_wrong_moment_
              ? "the moments do not come back from the checkpoint as they were"
              : "the moments survive, but the update differs: a weight, a count, a setting or a "
                "running power of beta is not restored";
    if (!updated_) findings.warnings.emplace_back(kResumeSawNoUpdate);
  }

 private:
  // All threads are on one step.
  void note_moment(int64_t iteration) {
    first_wrong_moment_ = std::min(first_wrong_moment_.load(), iteration);
  }

  const RunLayout& layout_;
  std::atomic<int64_t> first_wrong_moment_ = INT64_MAX;
  bool resumed_ = false;
  bool updated_ = false;
  Mismatches mismatches_;
};

}  // namespace

void add_resume_check(CheckSet& set) {
  if (set.layout.is_recorded) return set.add_for_job(&make_continuity_check);
  if (set.inputs.ranks != nullptr) return set.add(make_reshard_check(*set.inputs.ranks));
  set.add(std::make_unique<ResumeCheck>(set.layout));
}

}  // namespace optbench::verify
