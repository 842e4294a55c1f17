// `grad_norm` and `loss` as upstream tests have them: one value of the first step is within a
// tolerance of a run with FP32 state. Both precede the update, so alone they say nothing of it.
#include <algorithm>
#include <cmath>
#include <limits>

#include "lib/verify/checks/norm_verdict.h"
#include "lib/verify/checks/trace/job_checks.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

Failure value_at(const StepHeader& header, const char* name, double expected,
                 std::optional<double> reported) {
  return {header.iteration,
          0,
          "",
          0,
          name,
          expected,
          reported.value_or(std::numeric_limits<double>::quiet_NaN()),
          std::max(kRelativeTolerance * std::fabs(expected), kAbsoluteTolerance)};
}

CheckResult judge_value(const Failure& value) {
  CheckResult result =
      judge(value.state, std::fabs(value.actual - value.expected), value.bound.value(), 1);
  if (result.status == Status::fail) {
    result.reason = "it is not that of a run with FP32 gradients and state";
    result.failure = value;
  }
  return result;
}

class GradNormCheck final : public Check {
 public:
  void begin_step(const StepHeader& header) override {
    if (first_ || !header.norms || !std::isfinite(header.norms->unnarrowed) ||
        (header.dynamic_scale && header.skipped))
      return;
    first_ = value_at(header, "grad_norm", header.norms->unnarrowed, header.report.grad_norm);
  }

  void conclude(Findings& findings) const override {
    findings.checks.push_back(first_ ? judge_value(*first_) : judge("grad_norm", 0, 0, 0));
    if (first_) findings.first_grad_norm = first_->actual;
  }

 private:
  std::optional<Failure> first_;
};

class LossCheck final : public Check {
 public:
  void begin_step(const StepHeader& header) override {
    if (header.losses && header.losses->fp32_state)
      first_ = value_at(header, "loss", *header.losses->fp32_state, header.report.loss);
  }

  void conclude(Findings& findings) const override {
    if (first_) findings.checks.push_back(judge_value(*first_));
  }

 private:
  std::optional<Failure> first_;
};

}  // namespace

void add_grad_norm_check(CheckSet& set) {
  if (set.layout.is_recorded) return set.add_for_job(&make_trace_norm_check);
  if (set.layout.promises.own_norm) return set.add(make_own_norm_check(set.layout));
  set.add(std::make_unique<GradNormCheck>());
}

void add_loss_check(CheckSet& set) { set.add(std::make_unique<LossCheck>()); }

}  // namespace optbench::verify
