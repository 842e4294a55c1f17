// Records a trained workload's loss beside the unquantised run's. With a limit, `convergence`: the
// gap between their final losses is at most that share of what the unquantised run gained.
#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

constexpr int64_t kCurvePoints = 20;
// Below this share of the first loss, a gain may be no more than the batches' noise.
constexpr double kLeastGain = 0.05;

struct MeanLosses {
  int64_t count = 0;
  LossPoint sums;

  void add(const LossPoint& point) {
    ++count;
    sums = {point.step, sums.loss + point.loss, sums.unquantised + point.unquantised};
  }

  LossPoint mean() const {
    return {sums.step, sums.loss / static_cast<double>(count),
            sums.unquantised / static_cast<double>(count)};
  }
};

class ConvergenceCheck final : public Check {
 public:
  ConvergenceCheck(const RunLayout& layout, std::optional<double> max_loss_gap)
      : iterations_(layout.iterations), max_loss_gap_(max_loss_gap) {}

  void begin_step(const StepHeader& header) override {
    if (!header.losses) return;
    const LossPoint point{header.iteration,
                          header.report.loss.value_or(std::numeric_limits<double>::quiet_NaN()),
                          header.losses->unquantised};
    if (!first_) first_ = point;
    if (10 * header.iteration > 9 * iterations_) last_tenth_.add(point);
    window_.add(point);
    if (header.iteration * kCurvePoints / iterations_ >
        (header.iteration - 1) * kCurvePoints / iterations_) {
      curve_.push_back(window_.mean());
      window_ = {};
    }
  }

  void conclude(Findings& findings) const override {
    if (!first_) return;
    const LossPoint last = last_tenth_.mean();
    const double gap = last.loss - last.unquantised;
    findings.training = Training{first_->loss, last.loss, gap, curve_};
    if (!std::isfinite(last.loss))
      findings.warnings.emplace_back("training diverged: the loss ended infinite or NaN");
    if (!max_loss_gap_) return;
    const double gain = first_->unquantised - last.unquantised;
    // A loss that is not finite is judged, and fails, whatever the other run did.
    const bool learnt = gain > kLeastGain * std::fabs(first_->unquantised);
    const bool judged = learnt || !std::isfinite(last.loss);
    CheckResult result = judge("convergence", judged ? gap / std::fabs(gain) : 0, *max_loss_gap_,
                               judged ? last_tenth_.count : 0);
    if (!judged) result.reason = "the unquantised run did not learn";
    if (result.status == Status::fail) {
      result.reason =
          fmt::format("the loss ended at {:.4g}; unquantised, it went from {:.4g} to {:.4g}",
                      last.loss, first_->unquantised, last.unquantised);
    }
    findings.checks.push_back(result);
  }

 private:
  int64_t iterations_;
  std::optional<double> max_loss_gap_;
  std::optional<LossPoint> first_;
  MeanLosses window_;
  MeanLosses last_tenth_;
  std::vector<LossPoint> curve_;
};

}  // namespace

void add_convergence_check(CheckSet& set) {
  set.add<ConvergenceCheck>(set.layout,
                            set.runs("convergence") ? set.selection.max_loss_gap : std::nullopt);
}

}  // namespace optbench::verify
