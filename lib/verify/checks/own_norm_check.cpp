#include <cmath>

#include "lib/verify/checks/norm_verdict.h"

namespace optbench::verify {
namespace {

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

}  // namespace

std::unique_ptr<Check> make_own_norm_check(const RunLayout& layout) {
  return std::make_unique<OwnNormCheck>(layout);
}

}  // namespace optbench::verify
