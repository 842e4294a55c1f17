#include "lib/verify/continuity_check.h"

#include <fmt/format.h>

#include <set>

#include "lib/reference/rounding.h"
#include "lib/verify/mismatches.h"
#include "lib/verify/param_cast.h"
#include "lib/verify/saved_comparison.h"
#include "lib/verify/step_bound.h"

namespace optbench::verify {
namespace {

using subject::SavedArray;
using subject::TraceFile;

constexpr const char* kEditedWarning = "resume not checked at the steps that are marked as edited";

class ContinuityCheck final : public Check {
 public:
  ContinuityCheck(const subject::TraceSource& source, JobFaults& faults)
      : source_(source), faults_(faults) {}

  void begin_step(const StepHeader& header) override {
    const TraceFile& file = *source_.file();
    std::shared_ptr<const TraceFile> last = std::exchange(latest_, source_.file());
    if (!last || last->header.iteration != header.iteration - 1 || last->header.rank != header.rank)
      last = source_.trace().open(header.iteration - 1, header.rank);
    // A load may go back to any save, so its state has a check of its own.
    if (file.is_loaded) last = nullptr;
    std::map<std::string, int64_t>& counts = next_counts_[header.rank];
    if (last && header.edited) warnings_.emplace(kEditedWarning);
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
      if (known.empty() || header.groups[file.tensors[index].group].algorithm == Algorithm::sgd)
        continue;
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
    } else if (!warnings_.contains(kEditedWarning)) {
      findings.warnings.emplace_back("resume not checked: no element is in two adjacent steps");
    }
    findings.warnings.insert(findings.warnings.end(), warnings_.begin(), warnings_.end());
  }

 private:
  // This sees across gaps too: a moment that a run once had is never fresh again.
  void look_for_lost_moments(const TraceFile& file) {
    auto& [run_id, names] = with_moments_[file.header.rank];
    if (std::exchange(run_id, file.run_id) != file.run_id || file.is_loaded) names.clear();
    for (size_t index = 0; index < file.tensors.size(); ++index) {
      const subject::TensorRecord& tensor = file.tensors[index];
      const Slot slot = first_moment_of(tensor.storage);
      if (!tensor.storage.has(slot) || !file.header.updates(index)) continue;
      const bool is_new = names.insert(tensor.name).second;
      if (file.saved[index].before[slot] != nullptr || file.counts[index] <= 1 ||
          file.header.edited)
        continue;
      // The recorder's states show whether a moment that is new here was there before.
      if (is_new && file.launch == 0)
        warnings_.emplace(
            "some moments are fresh although their count is past 1: the state may have been lost");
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
        warnings_.emplace("resume not checked for tensors that leave the trace or change shape");
        continue;
      }
      for (const Slot slot : kCausalOrder) {
        if (!last.tensors[old].storage.has(slot) && !file.tensors[*now].storage.has(slot)) continue;
        const SavedValues start{file, *now, SavedArray::before(slot)};
        const SavedDifference difference =
            compare_saved({last, old, SavedArray::after(slot)}, start,
                          fmt::format("initial {}", name_of(slot)), source_.pool());
        if (difference.wrong > 0 && faults_.excuses(Allowable::edits, name)) continue;
        if (difference.wrong > 0 &&
            std::find(edited_.begin(), edited_.end(), name) == edited_.end())
          edited_.push_back(name);
        if (!verdict_.add(difference)) continue;
        is_edit_first_ = true;
        const bool is_undone =
            compare_saved({last, old, SavedArray::before(slot)}, start, "", source_.pool()).wrong ==
            0;
        verdict_.cause =
            cause_of(difference, fmt::format("{} of {}", name_of(slot), name), is_undone);
      }
    }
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

  const subject::TraceSource& source_;
  JobFaults& faults_;
  std::shared_ptr<const TraceFile> latest_;
  std::vector<std::string> edited_;  // the tensors that change between steps
  bool is_edit_first_ = false;       // among the failures
  SavedVerdict verdict_;
  Mismatches stale_;
  std::map<int, std::map<std::string, int64_t>> next_counts_;  // by rank and name
  // By rank: a run's id, and the tensors that have had moments in it.
  std::map<int, std::pair<std::string, std::set<std::string>>> with_moments_;
  std::set<std::string> warnings_;
};

}  // namespace

std::unique_ptr<Check> make_continuity_check(const subject::TraceSource& source,
                                             JobFaults& faults) {
  return std::make_unique<ContinuityCheck>(source, faults);
}

}  // namespace optbench::verify
