#include "lib/verify/checks/resume_check.h"

#include "lib/verify/mismatches.h"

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

std::unique_ptr<Check> make_resume_check(const RunLayout& layout) {
  return std::make_unique<ResumeCheck>(layout);
}

}  // namespace optbench::verify
