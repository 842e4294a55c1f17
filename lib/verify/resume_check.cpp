#include "lib/verify/resume_check.h"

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
    for (const Slot slot : kSlots)
      mismatches_.compare(header, slice, slot, slice.after[slot], slice.resumed[slot], "resumed ");
  }

  void conclude(Findings& findings) const override {
    if (!resumed_) return;
    findings.checks.push_back(mismatches_.bitwise_result("resume", layout_));
    if (!updated_)
      findings.warnings.emplace_back(
          "resume saw no update: every step after the checkpoint was skipped");
  }

 private:
  const RunLayout& layout_;
  bool resumed_ = false;
  bool updated_ = false;
  Mismatches mismatches_;
};

}  // namespace

std::unique_ptr<Check> make_resume_check(const RunLayout& layout) {
  return std::make_unique<ResumeCheck>(layout);
}

}  // namespace optbench::verify
