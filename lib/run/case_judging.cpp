#include "lib/run/case_judging.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "lib/core/version.h"
#include "lib/step/trace/trace_writer.h"
#include "lib/verify/verifier.h"

namespace optbench::suite {
namespace {

class ProgressObserver final : public subject::StepObserver {
 public:
  ProgressObserver(const subject::RunLayout& layout, ProgressListener listener)
      : layout_(layout), listener_(std::move(listener)) {}

  void observe(const subject::StepHeader& header, const subject::StepSlice& slice) override {
    if (slice.thread == 0)
      tell(header, static_cast<double>(slice.index) / static_cast<double>(layout_.slices.size()));
  }
  void end_step(const subject::StepHeader& header) override { tell(header, 1); }

 private:
  void tell(const subject::StepHeader& header, double of_step) const {
    listener_(header.iteration, (static_cast<double>(header.iteration - 1) + of_step) /
                                    static_cast<double>(layout_.iterations));
  }

  const subject::RunLayout& layout_;
  ProgressListener listener_;
};

// Whether any of the failures is one that the case's suite does not expect.
bool fails_the_case(const Case& test, const std::vector<verify::CheckResult>& failures) {
  return std::any_of(failures.begin(), failures.end(), [&](const verify::CheckResult& check) {
    return std::none_of(test.expected_failures.begin(), test.expected_failures.end(),
                        [&](const ExpectedFailure& rule) { return rule.check == check.name; });
  });
}

}  // namespace

void note_subject(const subject::SubjectDescription& tested, int threads, CaseResult& result) {
  result.tested = tested;
  result.resolved["backend"] = tested.backend;
  // The threads and the instruction set change no bit, so the command leaves them open.
  result.repro = command_for(*result.test, result.resolved);
  result.resolved["threads"] = std::to_string(threads);
  result.resolved["isa"] = tested.isa;
}

void judge_steps(subject::StepSource& steps, const RunOptions& options,
                 const ProgressListener& progress, CaseResult& result,
                 std::vector<std::unique_ptr<verify::Check>> extra) {
  const subject::RunLayout& layout = steps.layout();
  ProgressObserver observer(layout, progress);
  std::vector<subject::StepObserver*> observers{&observer};
  std::optional<subject::TraceWriter> trace;
  if (!result.trace.empty()) {
    const std::string producer =
        layout.is_foreign ? result.tested.value().subject : fmt::format("optbench {}", version());
    observers.push_back(&trace.emplace(layout, result.trace, options.trace_steps, producer));
  }
  const Case& test = *result.test;
  try {
    result.findings = verify::verify(steps, test.config.checks, observers, std::move(extra));
  } catch (const verify::FailedThenEnded& ending) {
    // A failure outranks an error, but one that is expected or planted would hide it.
    if (test.config.fault != nullptr || !fails_the_case(test, *ending.failures)) throw;
    result.findings = {};
    result.findings.checks = *ending.failures;
    result.findings.warnings.push_back(
        fmt::format("the case failed, and then ended early: {}", ending.what()));
  }
}

}  // namespace optbench::suite
