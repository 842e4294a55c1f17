// Keeps an idle run from passing: adds a failed check, `movement`, if every step was skipped or no
// weight moved although one should have. Warns where the run never exercised what it asked for,
// and where weights end up infinite or NaN, which the other checks can only match by class.
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cmath>

#include "lib/core/host/vectorised.h"
#include "lib/core/text.h"
#include "lib/verify/checks/trace/job_checks.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

bool any_nonzero(std::span<const float> values) {
  return std::any_of(values.begin(), values.end(), [](float value) { return value != 0; });
}

OPTBENCH_VECTORISED int64_t count_either_non_finite(std::span<const float> a,
                                                    std::span<const float> b) {
  int64_t count = 0;
  for (size_t i = 0; i < a.size(); ++i)
    count += (std::isfinite(a[i]) ? 0 : 1) | (std::isfinite(b[i]) ? 0 : 1);
  return count;
}

class MovementCheck final : public Check {
 public:
  MovementCheck(const RunLayout& layout, bool asks_for_clipping)
      : layout_(layout), asks_for_clipping_(asks_for_clipping) {}

  void begin_step(const StepHeader& header) override {
    if (header.iteration == layout_.iterations) weights_ += layout_.elements;
    // A trace has a step for each rank.
    if (iterations_ > 0 && header.iteration == iteration_) return;
    iteration_ = header.iteration;
    ++iterations_;
    scale_changed_ = scale_changed_ || (iterations_ > 1 && loss_scale_ != header.loss_scale);
    dynamic_scale_ = header.dynamic_scale;
    loss_scale_ = header.loss_scale;
    if (header.skipped) {
      ++skipped_;
      return;
    }
    // A trace's clipping is counted by its own check of the norm.
    if (layout_.is_recorded) return;
    max_norm_ = std::max(max_norm_, header.max_norm);
    if (header.max_norm > 0 && header.grad_scale < static_cast<float>(1 / header.loss_scale))
      ++clipped_;
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    if (header.iteration == layout_.iterations) count_non_finite(slice);
    if (moved_ || !is_updated(header, slice)) return;
    const std::span<const float> before = slice.before[slice.tensor->storage.weight()];
    const std::span<const float> after = slice.after[slice.tensor->storage.weight()];
    for (size_t i = 0; i < before.size(); ++i) {
      if (before[i] != after[i] && std::isfinite(after[i])) moved_ = true;
    }
    const Hyperparameters& group = header.groups[slice.tensor->group];
    // An unknown rule may spend its first steps on its state, as SOAP does.
    if (slice.tensor->storage.has_known_rule() && group.lr > 0 &&
        ((header.grad_scale != 0 && any_nonzero(slice.grad)) ||
         (group.weight_decay > 0 && any_nonzero(before)))) {
      should_move_ = true;
    }
  }

  void conclude(Findings& findings) const override {
    struct Seen {
      int64_t non_finite = 0;
      int64_t weights = 0;
      bool moved = false;
      bool should_move = false;
    } all;
    for (const Seen& seen : layout_.from_each_rank(
             "the movement check", Seen{non_finite_, weights_, moved_, should_move_})) {
      all = {all.non_finite + seen.non_finite, all.weights + seen.weights, all.moved || seen.moved,
             all.should_move || seen.should_move};
    }
    findings.skipped_steps = skipped_;
    findings.clipped_steps += clipped_;
    findings.final_loss_scale = loss_scale_;
    findings.non_finite_weights = all.non_finite;
    if (all.non_finite > 0 && !layout_.is_recorded) {
      findings.warnings.push_back(
          fmt::format("{} of {} ended infinite or NaN, so their updates were not measured",
                      with_commas(all.non_finite), counted(all.weights, "weight")));
    }
    if (skipped_ == iterations_ && !layout_.is_recorded) {
      fail(findings, "every step was skipped for a gradient norm that is not finite");
      return;
    }
    if (2 * skipped_ > iterations_) {
      findings.warnings.push_back(fmt::format(
          "{} of {} were skipped{}", with_commas(skipped_), counted(iterations_, "step"),
          layout_.is_recorded ? "" : " for a gradient norm that is not finite"));
    }
    if (dynamic_scale_ && !scale_changed_)
      findings.add(not_checked("dynamic loss scaling", "the scale never changed"));
    if (!all.moved && all.should_move)
      fail(findings, "no weight moved to a finite value, although the updates were not zero");
    if (!all.moved && !all.should_move)
      findings.no_verdict =
          "the update was not verified: it is zero for every weight, as when the lr or every "
          "gradient is zero";
    if (asks_for_clipping_ && max_norm_ > 0 && clipped_ == 0) {
      findings.add(not_checked(
          "clipping",
          fmt::format("the gradient norm never passed {}; a lower --clip-grad would test it",
                      max_norm_)));
    }
  }

 private:
  void count_non_finite(const StepSlice& slice) {
    non_finite_ += count_either_non_finite(slice.after[slice.tensor->storage.weight()],
                                           slice.after[Slot::param]);
  }

  void fail(Findings& findings, std::string reason) const {
    findings.checks.push_back(judge("movement", 1, 0, iterations_));
    findings.checks.back().reason = std::move(reason);
  }

  const RunLayout& layout_;
  bool asks_for_clipping_;
  std::atomic<int64_t> non_finite_ = 0;
  int64_t weights_ = 0;
  int64_t iteration_ = 0;
  int64_t iterations_ = 0;
  int64_t skipped_ = 0;
  int64_t clipped_ = 0;
  double max_norm_ = 0;
  double loss_scale_ = 1;
  bool dynamic_scale_ = false;
  bool scale_changed_ = false;
  std::atomic<bool> moved_ = false;
  std::atomic<bool> should_move_ = false;
};

}  // namespace

void add_movement_check(CheckSet& set) {
  add_stall_check(set);
  add_lost_update_check(set);
  set.add<MovementCheck>(set.layout, set.inputs.facts.asks_for_clipping);
}

}  // namespace optbench::verify
