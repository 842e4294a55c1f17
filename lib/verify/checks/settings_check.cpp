#include "lib/verify/checks/settings_check.h"

namespace optbench::verify {
namespace {

class SettingsCheck final : public Check {
 public:
  explicit SettingsCheck(const subject::StepSource& source) : source_(source) {}

  void conclude(Findings& findings) const override {
    const subject::SettingsAudit audit = source_.settings_audit();
    if (audit.compared == 0) return;
    CheckResult result = judge(kSettingsCheck, static_cast<double>(audit.wrong), 0, audit.compared);
    result.reason = audit.reason;
    result.cause = audit.cause;
    findings.checks.push_back(std::move(result));
  }

 private:
  const subject::StepSource& source_;
};

}  // namespace

std::unique_ptr<Check> make_settings_check(const subject::StepSource& source) {
  return std::make_unique<SettingsCheck>(source);
}

}  // namespace optbench::verify
