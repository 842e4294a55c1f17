#include "lib/verify/checks/trace/job_checks.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "lib/core/text.h"
#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/checks/norm_verdict.h"

namespace optbench::verify {
namespace {

// A norm that is further off than this changes the clipping, whatever the reason for its error.
constexpr double kMostNormError = 1.0 / 32;

// Adds up the gradient of one recorded iteration over its ranks, with each replica counted once.
class LogicalNorm {
 public:
  // Sums of squares. The first two are empty where the trace does not cover the whole gradient.
  struct Sums {
    std::optional<double> before_clipping = 0;
    std::optional<double> clipped = 0;  // as the optimizer got it
    double saved = 0;
    bool is_declared = false;   // some file gave a grad_sumsq
    bool has_unshared = false;  // the user says that the ranks train some tensors apart
    double with_replicas = 0;
    std::map<int, double> of_rank = {};
    DType dtype = DType::fp32;  // the coarsest of any gradient
    // How far PyTorch's way of summing takes any rank's norm down, and up, as a share of it. The
    // whole norm's error is a mean of the ranks', and so no larger.
    double norm_loss = 0;
    double norm_gain = 0;

    // The limit on an error that comes from the job's norm, rounded so many times, being too low or
    // too high. A norm that is too low leaves the clipped gradient too large.
    double tolerance(double expected, int roundings, bool is_norm_low) const {
      const double error = std::min(is_norm_low ? norm_loss : norm_gain, kMostNormError);
      return NormVerdict::tolerance(expected, dtype, roundings) + error / (1 - error) * expected;
    }
  };

  // `saved_sums` has the sum of squares of each tensor's saved gradient.
  void add(const subject::TraceFile& file, const std::vector<double>& saved_sums) {
    // Every rank has all of the other optimizers' gradients, so those count once.
    if (partial_.of_rank.empty())
      std::tie(partial_.before_clipping, partial_.clipped) = file.others_sumsq;
    double& own = partial_.of_rank[file.header.rank] = file.others_sumsq.first;
    for (size_t index = 0; index < file.tensors.size(); ++index) {
      const subject::TensorRecord& tensor = file.tensors[index];
      const subject::TraceTensor& saved = file.saved[index];
      if (tensor.frozen) continue;
      own += saved.grad_sumsq.value_or(saved.clipped_sumsq.value_or(saved_sums[index]));
      partial_.has_unshared = partial_.has_unshared || saved.is_unshared;
      partial_.is_declared = partial_.is_declared || saved.grad_sumsq;
      partial_.dtype = coarser_of(partial_.dtype, tensor.storage.grad);
      std::vector<Shard>& known = tensors_[tensor.name][{tensor.extent->origin(), saved.replicas}];
      const auto is_replica = [&](const Shard& shard) {
        // An empty shard may have any offset.
        return *shard.extent == *tensor.extent ||
               (((shard.before_clipping && saved.grad_sumsq) ||
                 (shard.clipped && saved.clipped_sumsq)) &&
                shard.extent->shard_length() != 0 && tensor.extent->shard_length() != 0);
      };
      if (std::none_of(known.begin(), known.end(), is_replica))
        known.push_back({tensor.extent, saved_sums[index], saved.grad_sumsq, saved.clipped_sumsq});
    }
    partial_.with_replicas += own;
    partial_.norm_loss = std::max(partial_.norm_loss, -file.norm_error);
    partial_.norm_gain = std::max(partial_.norm_gain, file.norm_error);
  }

  Sums sums() const {
    Sums all = partial_;
    const auto add_to = [](std::optional<double>& total, std::optional<double> part) {
      total = total && part ? std::optional(*total + *part) : std::nullopt;
    };
    for (const auto& tensor : tensors_) {
      add_to(all.before_clipping, whole_sum(tensor.second, &Shard::before_clipping));
      add_to(all.clipped, whole_sum(tensor.second, &Shard::clipped));
      for (const auto& place : tensor.second) {
        for (const Shard& shard : place.second) all.saved += shard.saved;
      }
    }
    return all;
  }

 private:
  struct Shard {
    std::shared_ptr<const subject::Extent> extent;
    double saved;
    std::optional<double> before_clipping;
    std::optional<double> clipped;
  };
  using Place = std::pair<Shape, std::optional<std::vector<int>>>;  // an offset, and its replicas
  using Shards = std::map<Place, std::vector<Shard>>;

  static std::optional<double> whole_sum(const Shards& shards,
                                         std::optional<double> Shard::*declared) {
    const int64_t length = element_count(shards.begin()->second.front().extent->shape());
    double sum = 0;
    int64_t covered = 0;
    bool has_part = false;
    for (const auto& place : shards) {
      for (const Shard& shard : place.second) {
        const bool is_whole = shard.extent->holds_whole_shard();
        // What can be measured is not taken on trust.
        const bool trusts = shard.*declared && (!is_whole || declared == &Shard::before_clipping);
        sum += trusts ? (shard.*declared).value() : shard.saved;
        covered += trusts ? shard.extent->shard_length().value_or(length) : shard.extent->saved();
        has_part = has_part || (!trusts && !is_whole);
      }
    }
    // Whole shards may add up to more: experts can share a name without being replicas.
    return covered == length || (covered > length && !has_part) ? std::optional(sum) : std::nullopt;
  }

  std::map<std::string, Shards> tensors_;
  Sums partial_;
};

class TraceNormCheck final : public JobCheck {
 public:
  explicit TraceNormCheck(RecordedJob& job) : JobCheck(job), used_norms_(job.used_norms) {}

  void begin_step(const StepHeader& /*header*/) override {
    squares_.assign(source_.layout().slices.size(), 0);
  }

  void observe(const StepHeader& /*header*/, const StepSlice& slice) override {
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
    if (header.report.grad_norm || header.max_norm > 0)
      norm_error_ = std::max({norm_error_, all.norm_loss, all.norm_gain});
    if (!header.skipped && source_.trace().is_whole_at(header.iteration)) note_norms(header, all);
    for (const StepHeader& of_rank : std::exchange(headers_, {})) {
      if (source_.trace().is_whole_at(header.iteration)) judge_rank(of_rank, all);
    }
  }

  void conclude(Findings& findings) const override {
    verdict_.add_to(findings);
    for (const auto& [what, why] : unchecked_) findings.add(not_checked(what, why));
    if (has_overflowed_) findings.warnings.emplace_back(kNormOverflowWarning);
    if (norm_error_ > kRelativeTolerance)
      findings.notes.push_back(fmt::format(
          "on a CPU, PyTorch's norm of gradients this large may be {:.2g}% off, since it adds "
          "their squares one by one in fp32{}",
          100 * norm_error_,
          norm_error_ > kMostNormError
              ? fmt::format(". Over {:.0f}% fails: take the norm in float64", 100 * kMostNormError)
              : ""));
    findings.clipped_steps = clipped_;
    findings.grad_norms = norms_;
    if (max_norm_ > 0 && clipped_ == 0) {
      const bool saw_only_results = std::ranges::any_of(
          used_norms_, [](const auto& step) { return step.second.is_below_limit; });
      const char* what = saw_only_results ? "the norm that the optimizer got" : "the gradient norm";
      findings.add(not_checked("clipping", fmt::format("{} never passed {}", what, max_norm_)));
    } else if (has_judged_clipping_) {
      findings.checked.emplace_back("clipping");
    } else if (!unchecked_.contains("clipping") && !unchecked_.contains("the norm and clipping") &&
               std::ranges::none_of(source_.trace().warnings, [](const std::string& text) {
                 return text.starts_with("the norm and clipping");
               })) {
      findings.add({"clipping", "none was seen"});
    }
  }

 private:
  void blame_idle_clipping(const StepHeader& header, const subject::IdleClipping& call) {
    std::string what = "came before the backward pass, or before the last of several";
    if (call.is_scaled) {
      what = "comes before unscaling, so the gradient is clipped while still scaled";
    } else if (call.is_after_copy) {
      what = "is of the model's gradients, after they were copied to the masters";
    } else if (call.tensors == 0) {
      what = "was given no tensors, as by a generator that is used up";
    } else if (!call.is_before_backward) {
      what = fmt::format("was given {} with no gradient", counted(call.tensors, "tensor"));
    }
    faults_.add({"grad_norm", Allowable::clipping,
                 "clipping is called, and misses the step's gradient",
                 fmt::format("the clipping for step {} {}", header.iteration, what),
                 failure_of_step(header, "clipped gradients", 1, 0)});
  }

  void note_norms(const StepHeader& header, const LogicalNorm::Sums& all) {
    if (all.clipped) used_norms_[header.iteration] = {std::sqrt(*all.clipped) * header.grad_scale};
    const std::optional<double> squares = all.is_declared ? all.before_clipping : all.clipped;
    if (header.report.grad_norm) {
      norms_.emplace_back(header.iteration, *header.report.grad_norm);
    } else if (squares) {
      norms_.emplace_back(header.iteration, std::sqrt(*squares) * header.grad_scale);
    }
  }

  // A trainer's configuration asks for the clipping, and no call shows the gradient before it.
  // Only the right norm leaves the gradient at exactly max_norm, so the result is evidence enough.
  void judge_clipped_result(const StepHeader& header, const LogicalNorm::Sums& all,
                            double squares) {
    const double used = std::sqrt(squares) * header.grad_scale;
    const double norm = header.report.grad_norm.value_or(used);
    if (subject::overflows_in_fp32(squares, header.report.grad_norm)) return;
    const double expected = norm * clip_factor(header.max_norm, norm);
    const double limit = all.tolerance(expected, 2 * kNormRoundings, used > expected);
    if (!header.report.grad_norm) {
      // A gradient that is below the limit may have been left alone, or clipped too far. Only its
      // multiple of the backward passes tells which.
      if (header.max_norm - used > all.tolerance(header.max_norm, 2 * kNormRoundings, false)) {
        used_norms_[header.iteration] = {used, true};
        return;
      }
      ++clipped_;
    }
    has_judged_clipping_ = true;
    if (used > header.max_norm + limit && std::fabs(used - norm) <= limit * norm / expected)
      return faults_.add({"grad_norm",
                          Allowable::clipping,
                          "the gradient is not clipped to its limit",
                          fmt::format("{} is {:g}, and the optimizer gets a norm of {:.4g}",
                                      source_.file()->asked_by, header.max_norm, used),
                          {header.iteration, header.rank, "", 0, "the clipped norm",
                           header.max_norm, used, limit}});
    verdict_.compare(
        header, "the clipped norm", expected, used, limit,
        {{expected * std::sqrt(squares / all.with_replicas),
          "replicated tensors are counted once for each rank that holds them"},
         {expected * std::sqrt(squares / all.of_rank.at(header.rank)),
          "the norm is not summed over ranks"},
         {expected / header.loss_scale, "the gradient is clipped while still scaled"}});
  }

  void count_clipping(const StepHeader& header, const LogicalNorm::Sums& all) {
    if (header.max_norm == 0) return;
    max_norm_ = std::max(max_norm_, header.max_norm);
    if (!header.report.grad_norm && !source_.file()->asked_by.empty()) return;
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
    if (all.has_unshared) {
      unchecked_.emplace("the norm and clipping", "the ranks train some tensors apart");
      return;
    }
    if (!source_.file()->asked_by.empty() && all.clipped)
      return judge_clipped_result(header, all, *all.clipped);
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
    const double limit = all.tolerance(header.max_norm, 2 * kNormRoundings, norm > header.max_norm);
    // Clipped in place, with no sum from before: only the right norm leaves exactly max_norm.
    if (!all.is_declared && header.max_norm > 0 && factor == 1 &&
        header.report.grad_norm > header.max_norm && std::fabs(norm - header.max_norm) <= limit) {
      has_judged_clipping_ = true;
      return verdict_.compare(header, "the clipped norm", header.max_norm, norm, limit);
    }
    if (header.report.grad_norm) {
      verdict_.compare(
          header, "grad_norm", norm, *header.report.grad_norm,
          all.tolerance(norm, kNormRoundings, *header.report.grad_norm < norm),
          {{std::sqrt(all.with_replicas) / unit,
            "replicated tensors are counted once for each rank that holds them"},
           {std::sqrt(all.of_rank.at(header.rank)) / unit, "the norm is not summed over ranks"},
           {norm * header.loss_scale,
            "the gradient is clipped while still scaled: the norm is taken before unscaling"},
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
    const double reported = header.report.grad_norm.value_or(0);
    const double limit = all.tolerance(norm, kNormRoundings, reported < norm);
    return all.is_declared && std::sqrt(all.clipped.value_or(all.saved)) <= norm + limit &&
           std::fabs(reported - norm) <= limit;
  }

  // With no max_norm, any further factor could be a clip's, except a second 1 / loss_scale.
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
    const double expected = norm * clip_factor(header.max_norm, norm);
    double used = std::sqrt(all.clipped.value_or(all.saved)) * header.grad_scale;
    const auto limit = [&] { return all.tolerance(expected, 2 * kNormRoundings, used > expected); };
    if (!all.clipped && (norm <= header.max_norm || header.grad_scale * unit < 1)) {
      used = norm * unit * header.grad_scale;
    } else if (!all.clipped && used <= expected + limit()) {
      unchecked_.emplace("clipping",
                         "the trace has only part of the clipped gradient, and no "
                         "clipped_sumsq");
      return;
    }
    has_judged_clipping_ = true;
    verdict_.compare(header, "the clipped norm", expected, used, limit(),
                     {{norm, "the gradient is not clipped"},
                      {expected / header.loss_scale, "the loss scale is divided out twice"}});
  }

  UsedNorms& used_norms_;
  std::vector<std::pair<int64_t, double>> norms_;  // by step, before clipping
  double max_norm_ = 0;
  double norm_error_ = 0;  // the largest at a step that took a norm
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

void add_trace_norm_check(CheckSet& set) { set.add_for_job<TraceNormCheck>(); }

}  // namespace optbench::verify
