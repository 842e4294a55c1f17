#include "lib/verify/grad_norm_check.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace optbench::verify {
namespace {

constexpr double kRelativeTolerance = 1e-3;
constexpr double kAbsoluteTolerance = 1e-5;

class GradNormCheck final : public Check {
 public:
  void begin_step(const StepHeader& header) override {
    if (compared_ > 0 || !header.norms || !std::isfinite(header.norms->unnarrowed)) return;
    compared_ = 1;
    first_.step = header.iteration;
    first_.state = "grad_norm";
    first_.expected = header.norms->unnarrowed;
    first_.actual = header.report.grad_norm.value_or(std::numeric_limits<float>::quiet_NaN());
  }

  void conclude(Findings& findings) const override {
    const double limit = std::max(kRelativeTolerance * first_.expected, kAbsoluteTolerance);
    CheckResult result =
        judge("grad_norm", std::fabs(first_.actual - first_.expected), limit, compared_);
    if (result.status == Status::fail) {
      result.reason = "the gradient norm is not the FP32 run's";
      result.failure = first_;
      result.failure->bound = limit;
    }
    if (compared_ > 0) findings.first_grad_norm = first_.actual;
    findings.checks.push_back(result);
  }

 private:
  int64_t compared_ = 0;
  Failure first_;
};

}  // namespace

std::unique_ptr<Check> make_grad_norm_check() { return std::make_unique<GradNormCheck>(); }

}  // namespace optbench::verify
