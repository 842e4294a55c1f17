#include "lib/verify/checks/norm_verdict.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

// What 2^26 squares that are flushed to zero in fp32 can take from a norm.
constexpr double kFlushedNorm = 0x1p-50;

}  // namespace

double NormVerdict::tolerance(double expected, DType dtype, int roundings) {
  const double u = unit_roundoff(dtype);
  return std::max(std::max(kRelativeTolerance, roundings * u) * expected,
                  dtype == DType::fp16 ? kAbsoluteTolerance : kFlushedNorm);
}

void NormVerdict::compare(const StepHeader& header, const std::string& what, double expected,
                          double actual, double limit, const NormCauses& causes) {
  CheckResult result = judge("grad_norm", std::fabs(actual - expected), limit, ++compared_);
  if (result.status == Status::fail) {
    result.failure = {header.iteration, header.rank, "", 0, what, expected, actual, limit};
    result.reason =
        fmt::format("{} is {:.6g}, and the whole gradient makes it {:.6g}", what, actual, expected);
    const auto fits = [&](const auto& cause) {
      return std::fabs(actual - cause.first) <= limit * cause.first / expected;
    };
    const auto cause = std::find_if(causes.begin(), causes.end(), fits);
    result.cause = cause == causes.end() ? kNoKnownCause : cause->second;
  }
  keep(std::move(result));
}

void NormVerdict::fail_to_skip(const StepHeader& header) {
  CheckResult result = judge("grad_norm", 1, 0, ++compared_);
  result.failure = failure_of_step(header, "skipped", 1, 0);
  result.reason = "the gradient is not finite";
  result.cause = "the step is applied although it should be skipped";
  keep(std::move(result));
}

void NormVerdict::add_to(Findings& findings) const {
  if (!kept_) return;
  findings.checks.emplace_back(*kept_).compared = compared_;
}

void NormVerdict::keep(CheckResult result) {
  if (kept_ && kept_->status == Status::fail) return;
  if (!kept_ || result.status == Status::fail ||
      result.value * kept_->limit > kept_->value * result.limit)
    kept_ = std::move(result);
}

}  // namespace optbench::verify
