// `grad_norm` and `loss` in a live run. Both precede the update, so alone they say nothing of it.
// As in upstream tests, the first step's value is within a tolerance of a run with FP32 state.
#include <algorithm>
#include <cmath>

#include "lib/verify/checks/norm_verdict.h"
#include "lib/verify/checks/trace/job_checks.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

Failure value_at(const StepHeader& header, const char* name, double expected,
                 std::optional<double> reported) {
  Failure value = failure_of_step(header, name, expected, reported.value_or(std::nan("")));
  value.rank = 0;  // all ranks give the same result, from rank 0's report
  value.bound = std::max(kRelativeTolerance * std::fabs(expected), kAbsoluteTolerance);
  return value;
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

// `grad_norm` at every step, for a subject that sums its own norm. It gives no result if the
// subject reports no norm.
class OwnNormCheck final : public Check {
 public:
  explicit OwnNormCheck(const RunLayout& layout) {
    for (const subject::TensorRecord& tensor : layout.tensors) {
      if (tensor.arithmetic.scaling.value_or(DType::fp32) != DType::fp32)
        dtype_ = tensor.arithmetic.scaling.value();
    }
  }

  void begin_step(const StepHeader& header) override {
    const double norm = header.norms.value().stored;
    const bool overflows =
        subject::overflows_in_fp32(std::pow(norm * header.loss_scale, 2), header.report.grad_norm);
    overflowed_ = overflowed_ || overflows;
    if (header.skipped || !header.report.grad_norm || overflows) return;
    const float reported = *header.report.grad_norm;
    if (!first_) first_ = reported;
    verdict_.compare(header, "grad_norm", norm, reported,
                     NormVerdict::tolerance(norm, dtype_, kNormRoundings),
                     {{norm * header.loss_scale, "the loss scale is not divided out"}});
  }

  void conclude(Findings& findings) const override {
    verdict_.add_to(findings);
    findings.first_grad_norm = first_;
    if (overflowed_) findings.warnings.emplace_back(kNormOverflowWarning);
  }

 private:
  DType dtype_ = DType::fp32;
  NormVerdict verdict_;
  std::optional<double> first_;
  bool overflowed_ = false;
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
  if (set.layout.is_recorded) return add_trace_norm_check(set);
  if (set.layout.promises.own_norm) return set.add<OwnNormCheck>(set.layout);
  set.add<GradNormCheck>();
}

void add_loss_check(CheckSet& set) { set.add<LossCheck>(); }

}  // namespace optbench::verify
