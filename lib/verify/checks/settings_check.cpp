// `settings`: a driven optimizer's groups hold the settings that it was given, after it is made,
// after a load and after each step. It is left out for a subject that keeps no settings of its own.
#include "lib/verify/checks/trace/job_checks.h"

namespace optbench::verify {
namespace {

class SettingsCheck final : public Check {
 public:
  explicit SettingsCheck(const subject::StepSource& source) : source_(source) {}

  void conclude(Findings& findings) const override {
    const subject::SettingsAudit audit = source_.settings_audit();
    if (audit.compared == 0) return;
    CheckResult result = judge("settings", static_cast<double>(audit.wrong), 0, audit.compared);
    result.reason = audit.reason;
    result.cause = audit.cause;
    findings.checks.push_back(std::move(result));
  }

 private:
  const subject::StepSource& source_;
};

}  // namespace

void add_settings_check(CheckSet& set) {
  set.add<SettingsCheck>(set.source);
  add_asked_settings_check(set);
}

}  // namespace optbench::verify
