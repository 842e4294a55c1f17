#include "lib/run/planting.h"

#include <fmt/format.h>

#include "lib/subject/faults/fault.h"

namespace optbench::run {

subject::FaultHooks hooks_for(const Case& test, int rank) {
  subject::FaultHooks hooks = test.hooks;
  if (test.config.fault == nullptr) return hooks;
  const subject::LibraryChanges changes = test.config.fault->library;
  const auto memory = std::make_shared<subject::FaultMemory>();
  hooks.wrap_backend = [=](std::shared_ptr<backend::Backend> backend) {
    return subject::with_changed_launches(std::move(backend), changes, rank);
  };
  hooks.change_setup = changes.set_up;
  hooks.change_checkpoint = changes.load;
  if (changes.finalise != nullptr)
    hooks.finalize_gradients = [=](optim::GradientFinaliser& gradients) {
      changes.finalise(gradients, *memory);
    };
  if (changes.watch == nullptr) return hooks;
  hooks.wrap_world = [=](comm::Group world) {
    return std::make_shared<subject::WatchedGroup>(
        std::move(world), [=](const subject::Call& call, const std::function<void()>& proceed) {
          changes.watch(call, proceed, *memory);
        });
  };
  return hooks;
}

Case control_of(const Case& test) {
  Case control = test;
  control.config.fault = nullptr;
  return control;
}

Case usual_test_of(const Case& test) {
  Case usual = test;
  usual.steps = 1;
  usual.config.checks.names = {"grad_norm", "loss"};
  usual.config.schedule = {};
  usual.config.reshard_to.reset();
  return usual;
}

void settle_fault(const CaseResult& control, const CaseResult& usual, CaseResult& result) {
  const subject::Fault& fault = *result.test->config.fault;
  if (result.status == Status::error ||
      (result.status == Status::skip && result.findings.checks.empty()))
    return;
  for (const CaseResult* other : {&control, &usual}) {
    if (other->status != Status::error) continue;
    result.status = Status::error;
    result.reason =
        fmt::format("{}: {}", other == &control ? "its control" : "the usual test", other->reason);
    return;
  }
  FaultOutcome& outcome = result.fault.emplace();
  outcome.control = control.status;
  for (const verify::CheckResult& check : usual.findings.checks)
    outcome.usual_test_sees |=
        check.status == Status::fail && (check.name == "grad_norm" || check.name == "loss");
  for (verify::CheckResult& check : result.findings.checks) {
    const bool is_expected = check.name == fault.check;
    if (check.status == Status::fail) {
      outcome.is_caught |= is_expected;
      check.status = Status::xfail;
      check.expectation = fault.mechanism;
    } else if (is_expected) {
      check.status = Status::fail;
      check.reason = "it does not see the planted fault: " + fault.mechanism;
    }
  }
  // They would be about a run that is wrong on purpose.
  result.findings.warnings.clear();
  result.findings.unchecked.clear();
  result.status =
      outcome.is_caught && control.status == Status::pass ? Status::xfail : Status::fail;
  result.reason = fmt::format("{}: {}", fault.check, fault.mechanism);
  if (!outcome.is_caught)
    result.reason = fmt::format("{} misses the planted fault: {}", fault.check, fault.mechanism);
  if (control.status != Status::pass)
    result.reason = "the honest control does not pass: " + control.reason;
}

}  // namespace optbench::run
