#include "lib/verify/checks/trace/job_checks.h"

#include <fmt/format.h>

#include <set>

#include "lib/core/text.h"

namespace optbench::verify {
namespace {

class UnknownRuleCheck final : public JobCheck {
 public:
  using JobCheck::JobCheck;

  void begin_step(const StepHeader& /*header*/) override {
    const subject::TraceFile& file = *source_.file();
    for (const subject::TensorRecord& tensor : file.tensors) {
      if (tensor.storage.has_known_rule()) {
        has_known_rule_ = true;
      } else {
        tensors_[file.why_unknown[tensor.group]].insert(tensor.name);
      }
    }
  }

  void conclude(Findings& findings) const override {
    for (const auto& [why, names] : tensors_) {
      const std::string what =
          has_known_rule_ ? "the update of " + tensors_in_words({names.begin(), names.end()})
                          : "the update";
      findings.add({what, why});
      findings.no_verdict = fmt::format("{} was not checked: {}", what, why);
    }
  }

 private:
  std::map<std::string, std::set<std::string>> tensors_;  // by why their rule is not known
  bool has_known_rule_ = false;
};

}  // namespace

void add_unknown_rule_check(CheckSet& set) { set.add_for_job<UnknownRuleCheck>(); }

}  // namespace optbench::verify
