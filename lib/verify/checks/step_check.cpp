// `step`: each element of each state is within its derived bound of an FP64 step from the same
// state, and the parameter of a lossless master is its cast. The value is the worst error over
// its bound.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lib/core/text.h"
#include "lib/step/tensor_maxima.h"
#include "lib/verify/bounds/slice_judge.h"
#include "lib/verify/checks/trace/job_checks.h"
#include "lib/verify/diagnosis/evidence.h"
#include "lib/verify/diagnosis/implementations.h"
#include "lib/verify/matrix/matrix_check.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

// For each group of a recorded job: whether its decay and its eps were ever large enough for the
// step bound to notice their loss.
class TermVisibility {
 public:
  void begin_step(const RunLayout& layout, const StepHeader& header) {
    std::vector<std::vector<std::string>> members(header.groups.size());
    for (const subject::TensorRecord& tensor : layout.tensors)
      members[tensor.group].push_back(tensor.name);
    current_.assign(members.size(), nullptr);
    for (size_t index = 0; index < layout.tensors.size(); ++index) {
      const size_t number = layout.tensors[index].group;
      if (!header.updates(index) || layout.tensors[index].length == 0) continue;
      Group& group = *(current_[number] = &groups_[members[number].front()]);
      if (group.name.empty())
        group.name = fmt::format("group {}, with {}", number, tensors_in_words(members[number]));
      const Hyperparameters& values = header.groups[number];
      if (rule_of(values).reach == Reach::matrix) continue;
      group.decay.is_asked = group.decay.is_asked || values.weight_decay > 0;
      group.eps.is_asked = group.eps.is_asked || rule_of(values).value_of("eps", values) > 0;
    }
  }

  // prepare and take are called before and after a slice is judged, from any thread.
  void prepare(const StepSlice& slice, ThreadTally& tally) {
    const std::lock_guard lock(mutex_);
    const Group& group = *current_[slice.tensor->group];
    tally.decay_seen = group.decay.is_seen || !group.decay.is_asked;
    tally.eps_seen = group.eps.is_seen || !group.eps.is_asked;
  }

  void take(const StepSlice& slice, const ThreadTally& tally) {
    const std::lock_guard lock(mutex_);
    Group& group = *current_[slice.tensor->group];
    group.decay.is_seen = group.decay.is_seen || (group.decay.is_asked && tally.decay_seen);
    group.eps.is_seen = group.eps.is_seen || (group.eps.is_asked && tally.eps_seen);
  }

  void add_to(Findings& findings) const {
    const auto unseen = [&](Term Group::*term) {
      std::vector<std::string_view> names;
      for (const auto& entry : groups_) {
        const Term& its = entry.second.*term;
        if (its.is_asked && !its.is_seen) names.push_back(entry.second.name);
      }
      return fmt::format("{}", fmt::join(names, "; and in "));
    };
    if (const std::string names = unseen(&Group::decay); !names.empty())
      findings.add(not_verified("weight decay", "it is below the step bound in " + names));
    if (const std::string names = unseen(&Group::eps); !names.empty())
      findings.add({"eps", "it is below the step bound in " + names});
  }

 private:
  struct Term {
    bool is_asked = false;
    bool is_seen = false;
  };
  struct Group {
    std::string name;
    Term decay;
    Term eps;
  };

  std::mutex mutex_;
  // Keyed by the name of the group's first tensor, since its number may differ between ranks.
  std::map<std::string, Group> groups_;
  std::vector<Group*> current_;  // by group number, in the current step
};

class StepCheck final : public Check {
 public:
  StepCheck(const RunLayout& layout, ParamCast& cast)
      : layout_(layout), cast_(cast), maxima_(layout), tallies_(layout.threads) {}

  bool wants_survey() const override { return maxima_.needed(); }

  void begin_step(const StepHeader& header) override {
    maxima_.reset();
    evidence_.begin_step();
    for (const subject::TensorRecord& tensor : layout_.tensors) {
      const SlotFormat& weight = tensor.storage.format(tensor.storage.weight());
      is_stochastic_ =
          is_stochastic_ || (weight.rounding == Rounding::stochastic && !weight.lossless());
      may_underflow_ = may_underflow_ || tensor.arithmetic.math == DType::fp16;
    }
    if (layout_.is_recorded) terms_.begin_step(layout_, header);
    if (!layout_.is_recorded && !layout_.promises.reference_bits)
      exact_.compare(header, "skipped", header.skipped ? 1 : 0, header.report.skipped ? 1 : 0);

    for (const Hyperparameters& group : header.groups) {
      decay_asked_ =
          decay_asked_ || (group.weight_decay > 0 && rule_of(group).reach != Reach::matrix);
      if (const auto variant = implementations_of(group.algorithm).variant)
        add_once(variant(group), variants_);
    }
  }

  void survey(const StepHeader& /*header*/, const StepSlice& slice) override {
    maxima_.raise(slice, slice.after);
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    const Storage& storage = slice.tensor->storage;
    for (const Slot slot : {Slot::param, storage.weight()}) {
      if (!layout_.promises.reference_bits && !slice.initial_weights.empty() &&
          (slot == Slot::param || storage.format(slot).lossless()))
        exact_.compare(header, slice, slot, slice.initial_weights, slice.before[slot], "initial ");
    }
    // An unknown rule may even move a tensor that has no gradient.
    if (!storage.has_known_rule()) {
      if (is_updated(header, slice) && param_is_cast_of_stored(storage))
        exact_.compare(header, slice, Slot::param, cast_.of(slice, slice.after[Slot::master]),
                       slice.after[Slot::param]);
      return;
    }
    if (!is_updated(header, slice)) {
      bool changed = false;
      for (const Slot slot : kSlots)
        changed |= exact_.compare(header, slice, slot, slice.before[slot], slice.after[slot]);
      if (changed) evidence_.add(header, slice, {}, {});
      return;
    }
    ThreadTally& tally = tallies_[slice.thread];
    if (layout_.is_recorded) terms_.prepare(slice, tally);
    judge_slice(header, slice, maxima_.of(slice), !layout_.promises.reference_bits, tally,
                bounded_);
    if (layout_.is_recorded) terms_.take(slice, tally);
    const bool is_miscast =
        param_is_cast_of_stored(storage) &&
        exact_.compare(header, slice, Slot::param, cast_.of(slice, slice.after[Slot::master]),
                       slice.after[Slot::param]);
    if (is_miscast || !tally.wrong.empty())
      evidence_.add(header, slice, maxima_.of(slice), tally.wrong);
  }

  void conclude(Findings& findings) const override {
    Tally own;
    for (const Tally& tally : tallies_) own.add(tally);
    Tally all;
    for (const Tally& tally : layout_.from_each_rank("the step check", own)) all.add(tally);
    const Mismatches::Total bounded = bounded_.total(layout_);
    const std::optional<Failure>& beyond = bounded.first;
    const std::optional<Failure> inexact = exact_.total(layout_).first;
    if (inexact) all.worst = kInfinity;
    CheckResult result =
        judge("step", all.worst, 1, std::max<int64_t>(bounded.compared, inexact ? 1 : 0));
    if (beyond && (!inexact || beyond->step <= inexact->step)) {
      result.failure = beyond;
      result.reason = fmt::format("{} of {} beyond the rounding bound", with_commas(bounded.wrong),
                                  counted(bounded.compared, "value"));
    } else if (inexact) {
      result.failure = inexact;
      result.reason = "a value that must be exact is not";
    }
    if (result.failure) result.cause = cause_of(*result.failure);
    // Where nothing else judges the weights, a bound that hides every update is no verdict.
    const bool stands_alone = !layout_.promises.reference_bits;
    if (stands_alone && result.status == Status::pass && all.updates.asked > 0 &&
        all.updates.visible == 0 && !is_stochastic_) {
      result.status = Status::skip;
      result.reason = "no weight's update is larger than its bound";
    }
    if (const bool has_unjudged = list_unjudged(findings);
        has_unjudged && stands_alone && result.status == Status::pass && all.updates.asked == 0) {
      result.status = Status::skip;
      result.reason = "no weight's update has a bound";
    }
    for (const std::string& variant : variants_) {
      if (result.status == Status::pass) findings.checked.push_back(variant);
    }
    findings.checks.push_back(result);
    if (bounded.compared > 0) warn(all, findings);
    terms_.add_to(findings);
  }

 private:
  // Gives whether the weights of any tensor were left with no bound.
  bool list_unjudged(Findings& findings) const {
    std::map<std::string_view, std::set<std::string>> all;
    for (const ThreadTally& tally : tallies_) {
      for (const auto& [why, names] : tally.unjudged) all[why].insert(names.begin(), names.end());
    }
    for (const auto& [why, names] : all)
      findings.add(not_checked("some updates of " + tensors_in_words({names.begin(), names.end()}),
                               std::string(why)));
    return !all.empty();
  }

  // Collective.
  std::string cause_of(const Failure& failure) const {
    if (failure.state.starts_with("initial "))
      return fmt::format("the {} is not the weights that were loaded", failure.state.substr(8));
    if (failure.state == "skipped")
      return failure.actual == 0 ? "a step that must be skipped is reported as applied"
                                 : "a step with a finite gradient is skipped";
    if (layout_.peers == nullptr) return diagnose(evidence_);
    const std::string own = layout_.peers->rank() == failure.rank ? diagnose(evidence_) : "";
    return comm::gather_texts(*layout_.peers, "a diagnosis", own)
        .at(static_cast<size_t>(failure.rank));
  }

  void warn(const Tally& all, Findings& findings) const {
    std::vector<std::string>& warnings = findings.warnings;
    const auto& [worst, unbounded, decay_seen, from_stored, updates] = all;
    if (from_stored > 0)
      warnings.emplace_back(
          "the update takes the moments after they are rounded for storage, which adds their error "
          "to it");
    if (decay_asked_ && !decay_seen && !layout_.is_recorded)
      findings.add(not_verified("weight decay", "it is smaller than the step bound everywhere"));
    if (2 * updates.visible < updates.asked) {
      const std::string weights =
          fmt::format("{}% of weights", 100 * (updates.asked - updates.visible) / updates.asked);
      const char* why = "their updates are smaller than the step bound";
      const char* fate = is_stochastic_ ? "move only by chance" : "cannot move";
      warnings.push_back(
          fmt::format("{} {}: {}", weights, may_underflow_ ? "were not verified" : fate, why));
      if (may_underflow_)
        findings.unchecked.push_back({weights, why, Unchecked::Kind::below_bound, warnings.back()});
    }
    if (unbounded > 0) {
      warnings.push_back(
          fmt::format("{} had no step bound: they overflow, or divide by almost zero",
                      counted(unbounded, "value")));
    }
  }

  const RunLayout& layout_;
  ParamCast& cast_;
  subject::TensorMaxima maxima_;
  std::vector<ThreadTally> tallies_;
  std::vector<std::string> variants_;  // of the rules that have several, in words
  bool decay_asked_ = false;
  bool is_stochastic_ = false;  // some weight is rounded stochastically
  bool may_underflow_ = false;  // fp16 math, which widens the bound far beyond a spacing
  Mismatches bounded_;
  Mismatches exact_;
  Evidence evidence_;
  TermVisibility terms_;
};

}  // namespace

void add_step_check(CheckSet& set) {
  set.add<StepCheck>(set.layout, set.cast);
  add_matrix_check(set);
  add_block_check(set);
}

}  // namespace optbench::verify
