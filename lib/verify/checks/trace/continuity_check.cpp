#include "lib/verify/checks/trace/job_checks.h"

#include <fmt/format.h>

#include <cmath>
#include <set>

#include "lib/reference/rounding.h"
#include "lib/verify/checks/trace/restored_state.h"
#include "lib/verify/mismatches.h"
#include "lib/verify/param_cast.h"
#include "lib/verify/saved_comparison.h"

namespace optbench::verify {
namespace {

using subject::TraceArray;
using subject::TraceFile;

Unchecked no_resume(const std::string& where) {
  return {"resume", where, Unchecked::Kind::no_evidence, "resume not checked " + where};
}

// Two sums of the same doubles, in whatever order, are this near, relative to their magnitudes.
constexpr double kTotalsError = 0x1p-44;
// Below this, a second moment may have been flushed to zero.
constexpr double kLeastUnflushed = 0x1p-100;

class ContinuityCheck final : public JobCheck {
 public:
  using JobCheck::JobCheck;

  void begin_step(const StepHeader& header) override {
    const TraceFile& file = *source_.file();
    std::shared_ptr<const TraceFile> last = earlier_file(header);
    // A load may go back to any save, so its state has a check of its own.
    if (file.is_loaded) last = nullptr;
    if (last && last->header.iteration != header.iteration - 1) {
      if (file.launch > 0 && !header.edited) look_for_shrunk_moments(*last, file);
      last = nullptr;
    }
    std::map<std::string, int64_t>& counts = next_counts_[header.rank];
    has_edited_step_ = has_edited_step_ || (last && header.edited);
    if (last && !header.edited) {
      compare_with(*last, file);
    } else {
      counts.clear();
    }
    look_for_lost_moments(file);
    for (size_t index = 0; !header.skipped && index < file.tensors.size(); ++index) {
      const std::string& name = file.tensors[index].name;
      // Libraries differ on whether a step with no gradient counts.
      const auto known = counts.extract(name);
      if (file.tensors[index].frozen) continue;
      counts[name] = file.counts[index] + 1;
      if (known.empty() || !file.tensors[index].storage.rule().uses_count) continue;
      verdict_.add_count(
          header, name, "step", known.mapped(), file.counts[index],
          fmt::format("the count goes from {} to {}", known.mapped() - 1, file.counts[index]));
    }
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    if (header.edited || !param_is_cast_of_stored(slice.tensor->storage)) return;
    std::vector<float> cast(slice.range.length);
    reference::cast_to_param(slice.tensor->storage, slice.before[Slot::master], cast);
    stale_.compare(header, slice, Slot::param, cast, slice.before[Slot::param], "initial ");
  }

  void conclude(Findings& findings) const override {
    CheckResult result = verdict_.result("resume");
    if (is_edit_first_) result.cause += how_to_allow(Allowable::edits, edited_);
    const CheckResult stale = stale_.bitwise_result("resume", source_.layout());
    // A wrong cast within a step is the step check's to explain.
    if (stale.failure && (!result.failure || stale.failure->step < result.failure->step)) {
      result = stale;
      result.cause =
          "the step begins with a parameter that is not the cast of its master, and overwrites it";
    }
    if (verdict_.has_result() || result.failure) {
      findings.checks.push_back(result);
    } else if (!has_edited_step_) {
      findings.add(not_checked("resume", "no element is in two adjacent steps"));
    }
    if (has_edited_step_) findings.add(no_resume("at the steps that are marked as edited"));
    if (has_lost_tensor_)
      findings.add(no_resume("for tensors that leave the trace or change shape"));
    if (has_fresh_moments_)
      findings.warnings.emplace_back(
          "some moments are fresh although their count is past 1: the state may have been lost");
  }

 private:
  // The rank's last file before this one, if it has one.
  std::shared_ptr<const TraceFile> earlier_file(const StepHeader& header) {
    std::shared_ptr<const TraceFile> last = std::exchange(latest_, source_.file());
    const subject::TraceFiles& files = source_.trace().files();
    const auto own = files.find(header.iteration);
    if (own == files.begin()) return nullptr;
    const int64_t iteration = std::prev(own)->first;
    if (last && last->header.iteration == iteration && last->header.rank == header.rank)
      return last;
    return source_.trace().open(iteration, header.rank);
  }

  // Over k steps, an fp32 second moment keeps at least beta2^k of itself. Half of that leaves room
  // for a beta2 that is scheduled. A load or an edit in between would show in `interruptions`.
  void look_for_shrunk_moments(const TraceFile& last, const TraceFile& file) {
    if (file.interruptions != last.interruptions || file.launch != last.launch) return;
    const auto steps = static_cast<double>(file.header.iteration - last.header.iteration - 1);
    for (size_t index = 0; index < file.tensors.size(); ++index) {
      const subject::TensorRecord& tensor = file.tensors[index];
      const std::optional<size_t> old = last.find(tensor.name);
      const std::optional<Slot> slot = tensor.storage.average(2);
      if (!old || !slot || file.saved[index].before[*slot] == nullptr ||
          !tensor.storage.format(*slot).lossless() ||
          last.tensors[*old].storage.algorithm != tensor.storage.algorithm ||
          last.extent(*old).shape() != file.extent(index).shape())
        continue;
      const std::string& beta = tensor.storage.rule().average(2)->beta;
      const double beta2 = std::min(file.header.groups[tensor.group][beta],
                                    last.header.groups[last.tensors[*old].group][beta]);
      const SavedDifference sums =
          compare_saved({last, *old, TraceArray::after(*slot)},
                        {file, index, TraceArray::before(*slot)}, "", source_.pool());
      double least = std::pow(beta2, steps) * std::sqrt(sums.squared_expected) / 2;
      // A debiased moment is divided by a correction that grows, from at least this to at most 1.
      if (tensor.storage.rule().average(2)->is_debiased)
        least *= 1 - reference::integer_power(beta2, last.counts[*old]);
      if (!(std::sqrt(sums.squared_actual) < least) || least < kLeastUnflushed) continue;
      faults_.add(
          {"resume",
           Allowable::fresh_state,
           kLostState,
           fmt::format("{} of {} shrinks between steps {} and {} by more than {} "
                       "allows, as when it is reset",
                       name_of(*slot), tensor.name, last.header.iteration, file.header.iteration,
                       beta),
           {file.header.iteration, file.header.rank, tensor.name, kWholeTensor,
            fmt::format("the norm of {}", name_of(*slot)), least, std::sqrt(sums.squared_actual)}});
    }
  }

  // As a difference of one value, if a slot's sums over all blocks do not join.
  static SavedDifference compare_totals(const TraceFile& last, size_t old, const TraceFile& file,
                                        size_t index, Slot slot) {
    const std::optional<subject::SlotTotals>& ended = last.saved[old].whole.totals[slot];
    const std::optional<subject::SlotTotals>& begun = file.saved[index].whole.totals[slot];
    if (!ended || !begun || !(std::fabs(ended->after - begun->before) > kTotalsError * begun->size))
      return {};
    return SavedDifference::of_one(
        {file.header.iteration, file.header.rank, file.tensors[index].name, kWholeTensor,
         fmt::format("the sum of initial {}", name_of(slot)), ended->after, begun->before});
  }

  // This sees across gaps too: a moment that a run once had is never fresh again.
  void look_for_lost_moments(const TraceFile& file) {
    auto& [run_id, names] = with_moments_[file.header.rank];
    if (std::exchange(run_id, file.run_id) != file.run_id || file.is_loaded) names.clear();
    for (size_t index = 0; index < file.tensors.size(); ++index) {
      const subject::TensorRecord& tensor = file.tensors[index];
      const Slot slot = tensor.storage.first_moment();
      if (!tensor.storage.has(slot) || !tensor.storage.has_known_rule() ||
          !file.header.updates(index))
        continue;
      const bool is_new = names.insert(tensor.name).second;
      if (file.saved[index].before[slot] != nullptr || file.counts[index] <= 1 ||
          file.header.edited)
        continue;
      // The recorder's states show whether a moment that is new here was there before.
      if (is_new && file.launch == 0) has_fresh_moments_ = true;
      verdict_.add_count(file.header, tensor.name, "the moments kept", 1, is_new ? 1 : 0,
                         fmt::format("{} of {} is fresh at update {}, so the state was lost",
                                     name_of(slot), tensor.name, file.counts[index]));
    }
  }

  void compare_with(const TraceFile& last, const TraceFile& file) {
    for (size_t old = 0; old < last.tensors.size(); ++old) {
      const std::string& name = last.tensors[old].name;
      const std::optional<size_t> now = file.find(name);
      if (!now || last.extent(old).shape() != file.extent(*now).shape()) {
        has_lost_tensor_ = true;
        continue;
      }
      compare_other_state(last.saved[old].whole, file, *now);
      for (const Slot slot : kCausalOrder) {
        if (!last.tensors[old].storage.has(slot) && !file.tensors[*now].storage.has(slot)) continue;
        if (slot == Slot::param && file.saved[*now].whole.is_stepped_elsewhere) continue;
        const SavedValues start{file, *now, TraceArray::before(slot)};
        SavedDifference difference =
            compare_saved({last, old, TraceArray::after(slot)}, start,
                          fmt::format("initial {}", name_of(slot)), source_.pool());
        if (SavedDifference outside = compare_totals(last, old, file, *now, slot);
            difference.wrong == 0 && outside.wrong > 0)
          difference = std::move(outside);
        if (!is_first_edit(difference, name)) continue;
        const bool is_undone =
            compare_saved({last, old, TraceArray::before(slot)}, start, "", source_.pool()).wrong ==
            0;
        verdict_.cause =
            cause_of(difference, fmt::format("{} of {}", name_of(slot), name), is_undone);
      }
    }
  }

  void compare_other_state(const subject::WholeTensor& last, const TraceFile& file, size_t index) {
    const std::string& name = file.tensors[index].name;
    const std::map<std::string, std::string>& now = file.saved[index].whole.state_before;
    for (const auto& [key, digest] : last.state_after) {
      const auto found = now.find(key);
      if (found != now.end() && found->second == digest) continue;
      const Failure place{file.header.iteration,
                          file.header.rank,
                          name,
                          kWholeTensor,
                          "changes to initial " + key,
                          0,
                          1};
      if (is_first_edit(SavedDifference::of_one(place), name))
        verdict_.cause = fmt::format(
            "{} of {} was {} between two steps, and the job did not mark the step as edited", key,
            name, found == now.end() ? "dropped" : "changed");
    }
  }

  bool is_first_edit(const SavedDifference& difference, const std::string& name) {
    if (difference.wrong > 0 && faults_.excuses(Allowable::edits, name)) return false;
    if (difference.wrong > 0) add_once(name, edited_);
    const bool is_first = verdict_.add(difference);
    is_edit_first_ = is_edit_first_ || is_first;
    return is_first;
  }

  static std::string cause_of(const SavedDifference& difference, const std::string& what,
                              bool is_undone) {
    if (difference.is_bf16_rounding || difference.is_fp16_rounding)
      return fmt::format("{} was rounded to {} between steps, as by a checkpoint in that dtype",
                         what, difference.is_bf16_rounding ? "bf16" : "fp16");
    if (difference.is_zeroed)
      return what + " was reset between steps, as by a resume that loses the state";
    if (is_undone) return what + " went back to where the step before began";
    return what + " was changed between two steps, and the job did not mark the step as edited";
  }

  std::shared_ptr<const TraceFile> latest_;
  std::vector<std::string> edited_;  // the tensors that change between steps
  bool is_edit_first_ = false;       // among the failures
  SavedVerdict verdict_;
  Mismatches stale_;
  std::map<int, std::map<std::string, int64_t>> next_counts_;  // by rank and name
  // By rank: a run's id, and the tensors that have had moments in it.
  std::map<int, std::pair<std::string, std::set<std::string>>> with_moments_;
  bool has_edited_step_ = false;
  bool has_lost_tensor_ = false;
  bool has_fresh_moments_ = false;
};

}  // namespace

void add_continuity_check(CheckSet& set) { set.add_for_job<ContinuityCheck>(); }

}  // namespace optbench::verify
