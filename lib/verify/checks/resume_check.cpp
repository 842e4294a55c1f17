// `resume`: a fresh optimizer that loaded a checkpoint goes on exactly as the one that saved it.
#include <fmt/format.h>

#include <cmath>

#include "lib/reference/rounding.h"
#include "lib/verify/bounds/storage_bound.h"
#include "lib/verify/checks/replicas_check.h"
#include "lib/verify/checks/trace/job_checks.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

constexpr const char* kResumeSawNoUpdate =
    "resume saw no update: every step after the checkpoint was skipped";

// On one rank, where each step comes with the resumed copy's state.
class ResumeCheck final : public Check {
 public:
  explicit ResumeCheck(const RunLayout& layout) : layout_(layout) {}

  void begin_step(const StepHeader& header) override {
    if (!header.resumed_report) return;
    resumed_ = true;
    updated_ = updated_ || !header.skipped;
    mismatches_.compare(header, header.report, *header.resumed_report, "resumed ");
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    if (!header.resumed_report) return;
    for (const Slot slot : kCausalOrder) {
      const bool differs = mismatches_.compare(header, slice, slot, slice.after[slot],
                                               slice.resumed[slot], "resumed ");
      // All threads are on one step, so they cannot race to store different values.
      if (differs && !is_weight(slot))
        first_wrong_moment_ = std::min(first_wrong_moment_.load(), header.iteration);
    }
  }

  void conclude(Findings& findings) const override {
    if (!resumed_) return;
    findings.checks.push_back(mismatches_.bitwise_result("resume", layout_));
    if (const std::optional<Failure>& first = findings.checks.back().failure;
        first && !first->tensor.empty())
      findings.checks.back().cause =
          first->step >= first_wrong_moment_
              ? "the moments do not come back from the checkpoint as they were"
              : "the moments survive, but the update differs: a weight, a count, a setting or a "
                "running power of beta is not restored";
    if (!updated_) findings.warnings.emplace_back(kResumeSawNoUpdate);
  }

 private:
  const RunLayout& layout_;
  std::atomic<int64_t> first_wrong_moment_ = INT64_MAX;
  bool resumed_ = false;
  bool updated_ = false;
  Mismatches mismatches_;
};

constexpr int64_t kStretch = 1 << 18;

// Over ranks: halfway, a copy is loaded and goes on beside the subject. Their logical states are
// compared then, and at the end.
class ReshardCheck final : public Check {
 public:
  explicit ReshardCheck(const LiveRanks& ranks) : ranks_(ranks) {}

  void end_step(const StepHeader& header) override {
    if (header.iteration == layout_.iterations / 2) {
      copy_ = ranks_.make_copy();
      copy_holdings_.emplace(*layout_.peers, layout_.tensors, *copy_);
      compare(header, true);
    } else if (copy_) {
      const subject::StepReport report = ranks_.run.step_beside(header, *copy_);
      if (copy_->takes_part() && ranks_.sums_alike)
        mismatches_.compare(header, header.report, report, "resumed ");
      updated_ = updated_ || !header.skipped;
      if (header.iteration == layout_.iterations) compare(header, false);
    }
  }

  void conclude(Findings& findings) const override {
    if (!copy_) return;
    CheckResult result = mismatches_.bitwise_result("resume", layout_);
    if (rescaled_ > 0) {
      result.kind = "bound";
      findings.exceptions.emplace_back(
          "loading rounds state again where its scales cover other elements; resume holds those "
          "values to one rounding, and does not follow their tensors further");
    }
    findings.checks.push_back(result);
    if (!ranks_.sums_alike) {
      findings.warnings.emplace_back(
          "resume saw only the load: the copy sums its gradients in another order");
    } else if (rescaled_ > followed_) {
      findings.warnings.push_back(fmt::format(
          "resume saw only the load of {}% of the elements: their scales cover others after it",
          100 * rescaled_ / (rescaled_ + followed_)));
    } else if (!updated_) {
      findings.warnings.emplace_back(kResumeSawNoUpdate);
    }
  }

 private:
  bool is_rescaled(size_t tensor, Slot slot) const {
    const Storage& storage = layout_.tensors[tensor].storage;
    return storage.has(slot) && ranks_.holdings.scale_ranges(tensor, storage.format(slot)) !=
                                    copy_holdings_->scale_ranges(tensor, storage.format(slot));
  }

  void compare(const StepHeader& header, bool has_just_loaded) {
    compare_replicas(layout_, *copy_holdings_, *copy_, header, false, mismatches_);
    for (size_t tensor = 0; tensor < layout_.tensors.size(); ++tensor) {
      const subject::TensorRecord& record = layout_.tensors[tensor];
      const bool any_rescaled =
          std::ranges::any_of(kSlots, [&](Slot slot) { return is_rescaled(tensor, slot); });
      if (record.frozen || (!has_just_loaded && (any_rescaled || !ranks_.sums_alike))) continue;
      if (has_just_loaded) (any_rescaled ? rescaled_ : followed_) += element_count(record.shape);
      for (const Slot slot : kSlots) {
        // An FP8 parameter is cast again from its master.
        const bool is_recast = slot == Slot::param && record.storage.has_fp8_param() &&
                               is_rescaled(tensor, Slot::master);
        if (record.storage.has(slot) && !is_recast) compare_state(header, tensor, slot);
      }
    }
  }

  // Calls visit(begin, the subject's values, the copy's) on rank 0.
  template <class Visit>
  void for_each_stretch(size_t tensor, Slot slot, Visit visit) const {
    const subject::GatheredState copy_state(*layout_.peers, *copy_holdings_, *copy_);
    const int64_t length = element_count(layout_.tensors[tensor].shape);
    for (int64_t begin = 0; begin < length; begin += kStretch) {
      std::vector<float> own(static_cast<size_t>(std::min(kStretch, length - begin)));
      std::vector<float> copied(own.size());
      state_.read_state(tensor, slot, begin, own);
      copy_state.read_state(tensor, slot, begin, copied);
      if (layout_.peers->rank() == 0) visit(begin, own, copied);
    }
  }

  void compare_state(const StepHeader& header, size_t tensor, Slot slot) {
    const subject::TensorRecord& record = layout_.tensors[tensor];
    std::optional<float> amax;
    if (is_rescaled(tensor, slot)) {
      for_each_stretch(tensor, slot, [&](int64_t, std::vector<float>& own, std::vector<float>&) {
        amax = std::max(amax.value_or(0), reference::largest_finite_magnitude(own));
      });
    }
    for_each_stretch(
        tensor, slot, [&](int64_t begin, std::vector<float>& own, std::vector<float>& copied) {
          const auto bound_at = [&](size_t i) {
            return rescaling_bound(record.storage.format(slot), own[i], *amax);
          };
          for (size_t i = 0; amax && i < own.size(); ++i) {
            if (std::isfinite(own[i]) && std::fabs(double{copied[i]} - own[i]) <= bound_at(i))
              copied[i] = own[i];
          }
          mismatches_.compare(own, copied, tensor, [&](size_t i) {
            const int64_t element = begin + static_cast<int64_t>(i);
            const int rank = copy_holdings_->judge_of(tensor, element);
            const std::string state = fmt::format("resumed {}", name_of(slot));
            Failure failure{header.iteration, rank, record.name, element, state, own[i], copied[i]};
            if (amax) failure.bound = bound_at(i);
            return failure;
          });
        });
  }

  const LiveRanks& ranks_;
  const RunLayout& layout_ = ranks_.run.layout();
  subject::GatheredState state_{*layout_.peers, ranks_.holdings, ranks_.subject};
  std::unique_ptr<subject::RankSubject> copy_;
  std::optional<subject::Holdings> copy_holdings_;
  int64_t rescaled_ = 0;
  int64_t followed_ = 0;
  bool updated_ = false;
  Mismatches mismatches_;
};

}  // namespace

void add_resume_check(CheckSet& set) {
  if (set.layout.is_recorded) return add_continuity_check(set);
  if (set.inputs.ranks != nullptr) return set.add<ReshardCheck>(*set.inputs.ranks);
  set.add<ResumeCheck>(set.layout);
}

}  // namespace optbench::verify
