#include "lib/verify/resume_check.h"

#include "lib/verify/mismatches.h"

namespace optbench::verify {
namespace {

class ResumeCheck final : public Check {
 public:
  void begin_step(const StepHeader& header) override {
    if (!header.resumed_report) return;
    resumed_ = true;
    updated_ = updated_ || !header.skipped;
    const subject::StepReport& resumed = *header.resumed_report;
    mismatches_.compare(header, "resumed loss_scale", header.report.loss_scale.value_or(1),
                        resumed.loss_scale.value_or(1));
    mismatches_.compare(header, "resumed skipped", header.report.skipped ? 1 : 0,
                        resumed.skipped ? 1 : 0);
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    if (!header.resumed_report) return;
    for (const Slot slot : kSlots)
      mismatches_.compare(header, slice, slot, slice.after[slot], slice.resumed[slot], "resumed ");
  }

  void conclude(Findings& findings) const override {
    if (!resumed_) return;
    findings.checks.push_back(mismatches_.bitwise_result("resume"));
    if (!updated_)
      findings.warnings.emplace_back(
          "resume saw no update: every step after the checkpoint was skipped");
  }

 private:
  bool resumed_ = false;
  bool updated_ = false;
  Mismatches mismatches_;
};

}  // namespace

std::unique_ptr<Check> make_resume_check() { return std::make_unique<ResumeCheck>(); }

}  // namespace optbench::verify
