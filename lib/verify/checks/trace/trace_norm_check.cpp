#include "lib/verify/checks/trace/job_checks.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "lib/core/text.h"
#include "lib/verify/checks/norm_verdict.h"
#include "lib/verify/checks/trace/logical_norm.h"

namespace optbench::verify {
namespace {

class TraceNormCheck final : public Check {
 public:
  TraceNormCheck(const subject::TraceSource& source, JobFaults& faults)
      : source_(source), faults_(faults) {}

  void begin_step(const StepHeader& /*header*/) override {
    squares_.assign(source_.layout().slices.size(), 0);
  }

  void observe(const StepHeader& /*header*/, const StepSlice& slice) override {
    if (!source_.file()->guards_overflow) return;
    double sum = 0;
    for (const double value : slice.grad) sum += value * value;
    squares_[slice.index] = sum;
  }

  void end_step(const StepHeader& header) override {
    const subject::TraceFile& file = *source_.file();
    std::vector<double> sums(file.tensors.size());
    for (size_t slice = 0; slice < squares_.size(); ++slice)
      sums[source_.layout().slices[slice].tensor] += squares_[slice];
    norm_.add(file, sums);
    if (file.guards_overflow) headers_.push_back(header);
    if (file.idle_clipping && !header.skipped) blame_idle_clipping(header, *file.idle_clipping);
    if (!source_.ends_iteration()) return;
    const LogicalNorm::Sums all = std::exchange(norm_, {}).sums();
    if (!header.skipped) count_clipping(header, all);
    for (const StepHeader& of_rank : std::exchange(headers_, {})) {
      if (source_.trace().is_whole_at(header.iteration)) judge_rank(of_rank, all);
    }
  }

  void conclude(Findings& findings) const override {
    verdict_.add_to(findings);
    for (const auto& [what, why] : unchecked_) findings.add(not_checked(what, why));
    if (has_overflowed_) findings.warnings.emplace_back(kNormOverflowWarning);
    findings.clipped_steps = clipped_;
    if (max_norm_ > 0 && clipped_ == 0) {
      findings.add(
          not_checked("clipping", fmt::format("the gradient norm never passed {}", max_norm_)));
    } else if (has_judged_clipping_) {
      findings.checked.emplace_back("clipping");
    } else if (!unchecked_.contains("clipping") && !unchecked_.contains("the norm and clipping")) {
      findings.add({"clipping", "none was seen"});
    }
  }

 private:
  void blame_idle_clipping(const StepHeader& header, const subject::IdleClipping& call) {
    std::string what = "came before the backward pass, or before the last of several";
    if (call.tensors == 0) {
      what = "was given no tensors, as by a generator that is used up";
    } else if (!call.is_before_backward) {
      what = fmt::format("was given {} with no gradient", counted(call.tensors, "tensor"));
    }
    faults_.add({"grad_norm",
                 Allowable::clipping,
                 "clipping is called, and misses the step's gradient",
                 fmt::format("the clipping for step {} {}", header.iteration, what),
                 {header.iteration, header.rank, "", 0, "clipped gradients", 1, 0, std::nullopt}});
  }

  void count_clipping(const StepHeader& header, const LogicalNorm::Sums& all) {
    if (header.max_norm == 0) return;
    max_norm_ = std::max(max_norm_, header.max_norm);
    const double norm = header.report.grad_norm
                            ? *header.report.grad_norm
                            : std::sqrt(all.before_clipping.value_or(0)) * header.grad_scale;
    if (norm > header.max_norm || header.grad_scale < static_cast<float>(1 / header.loss_scale))
      ++clipped_;
  }

  void judge_rank(const StepHeader& header, const LogicalNorm::Sums& all) {
    const bool is_finite = std::isfinite(all.saved + all.before_clipping.value_or(0));
    if (header.skipped) return;
    if (!is_finite) return verdict_.fail_to_skip(header);
    if (header.max_norm == 0 && header.loss_scale != 1) judge_unscaling(header);
    if (!header.report.grad_norm && header.max_norm == 0) return;
    if (!all.before_clipping) {
      unchecked_.emplace("the norm and clipping",
                         "the trace has only part of the gradient, and no "
                         "grad_sumsq for the rest");
      return;
    }
    if (subject::overflows_in_fp32(*all.before_clipping, header.report.grad_norm)) {
      has_overflowed_ = true;
      return;
    }
    // A gradient that was unscaled before the step no longer carries the loss scale.
    const bool is_scaled =
        header.grad_scale != 1 && header.grad_scale * header.loss_scale < 1 + kRelativeTolerance;
    const double unit = is_scaled ? header.loss_scale : 1;
    const double norm =
        std::sqrt(*all.before_clipping) / (has_scaled_sums(header, all) ? header.loss_scale : unit);
    const double factor = header.grad_scale * unit;
    const double limit = NormVerdict::tolerance(header.max_norm, all.dtype, 2 * kNormRoundings);
    // Clipped in place, with no sum from before: only the right norm leaves exactly max_norm.
    if (!all.is_declared && header.max_norm > 0 && factor == 1 &&
        header.report.grad_norm > header.max_norm && std::fabs(norm - header.max_norm) <= limit) {
      has_judged_clipping_ = true;
      return verdict_.compare(header, "the clipped norm", header.max_norm, norm, limit);
    }
    if (header.report.grad_norm) {
      verdict_.compare(
          header, "grad_norm", norm, *header.report.grad_norm,
          NormVerdict::tolerance(norm, all.dtype, kNormRoundings),
          {{std::sqrt(all.with_replicas) / unit,
            "replicated tensors are counted once for each rank that holds them"},
           {std::sqrt(all.of_rank.at(header.rank)) / unit, "the norm is not summed over ranks"},
           {norm * header.loss_scale,
            "the norm carries the loss scale, as when clipping comes before unscaling"},
           {norm / header.loss_scale,
            is_scaled ? "the loss scale is divided out twice"
                      : "the loss scale is divided out of the norm, but not of the gradient"},
           {norm * norm, "the square root is not taken"}});
    }
    if (header.max_norm > 0) judge_clipping(header, all, norm, unit);
  }

  // A producer may take grad_sumsq before it unscales in place. Then the saved gradient is no
  // larger than the unscaled norm, which one that still carried the scale would be.
  static bool has_scaled_sums(const StepHeader& header, const LogicalNorm::Sums& all) {
    const double norm = std::sqrt(all.before_clipping.value()) / header.loss_scale;
    const double limit = NormVerdict::tolerance(norm, all.dtype, kNormRoundings);
    return all.is_declared && std::sqrt(all.clipped.value_or(all.saved)) <= norm + limit &&
           std::fabs(header.report.grad_norm.value_or(0) - norm) <= limit;
  }

  // With no max_norm, any factor beyond the loss scale's could be a clip's; but not just that
  // again.
  void judge_unscaling(const StepHeader& header) {
    const double factor = header.grad_scale * header.loss_scale;
    if (header.grad_scale == 1 || std::fabs(factor - 1) < kRelativeTolerance) return;
    if (std::fabs(factor * header.loss_scale - 1) > kRelativeTolerance) {
      unchecked_.emplace("grad_scale", "it is not 1 / loss_scale, and there is no max_norm");
      return;
    }
    verdict_.compare(header, "grad_scale times loss_scale", 1, factor, kRelativeTolerance,
                     {{factor, "the loss scale is divided out twice"}});
  }

  void judge_clipping(const StepHeader& header, const LogicalNorm::Sums& all, double norm,
                      double unit) {
    const double expected = norm * std::min(1.0, header.max_norm / (norm + 1e-6));
    const double limit = NormVerdict::tolerance(expected, all.dtype, 2 * kNormRoundings);
    double used = std::sqrt(all.clipped.value_or(all.saved)) * header.grad_scale;
    if (!all.clipped && (norm <= header.max_norm || header.grad_scale * unit < 1)) {
      used = norm * unit * header.grad_scale;
    } else if (!all.clipped && used <= expected + limit) {
      unchecked_.emplace("clipping",
                         "the trace has only part of the clipped gradient, and no "
                         "clipped_sumsq");
      return;
    }
    has_judged_clipping_ = true;
    verdict_.compare(header, "the clipped norm", expected, used, limit,
                     {{norm, "the gradient is not clipped"},
                      {expected / header.loss_scale, "the loss scale is divided out twice"}});
  }

  const subject::TraceSource& source_;
  JobFaults& faults_;
  double max_norm_ = 0;
  int64_t clipped_ = 0;
  bool has_judged_clipping_ = false;
  std::vector<double> squares_;      // of each slice
  LogicalNorm norm_;                 // of this iteration
  std::vector<StepHeader> headers_;  // of its ranks
  NormVerdict verdict_;
  std::map<std::string, std::string> unchecked_;  // why, by what
  bool has_overflowed_ = false;
};

}  // namespace

std::unique_ptr<Check> make_trace_norm_check(const subject::TraceSource& source,
                                             JobFaults& faults) {
  return std::make_unique<TraceNormCheck>(source, faults);
}

}  // namespace optbench::verify
