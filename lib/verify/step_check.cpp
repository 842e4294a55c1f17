#include "lib/verify/step_check.h"

#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "lib/core/text.h"
#include "lib/core/vectorised.h"
#include "lib/verify/diagnosis.h"
#include "lib/verify/mismatches.h"
#include "lib/verify/step_bound.h"
#include "lib/verify/storage_bound.h"
#include "lib/verify/tensor_maxima.h"

namespace optbench::verify {
namespace {

// How many elements need a closer look: those with no finite bound, or further off than `ratio`
// times theirs.
OPTBENCH_VECTORISED int64_t count_beyond(const Estimates& estimates, std::span<const float> actual,
                                         double ratio) {
  int64_t count = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double bound = estimates.bound[i] < kInfinity ? estimates.bound[i] : -kInfinity;
    count += std::fabs(actual[i] - estimates.value[i]) <= ratio * bound ? 0 : 1;
  }
  return count;
}

// How many of the terms factor * values[i] exceed their bound.
OPTBENCH_VECTORISED int64_t count_visible(double factor, std::span<const float> values,
                                          const Estimates& estimates) {
  int64_t count = 0;
  for (size_t i = 0; i < values.size(); ++i)
    count += factor * std::fabs(values[i]) > estimates.bound[i] ? 1 : 0;
  return count;
}

struct UpdateCounts {
  int64_t asked = 0;
  int64_t visible = 0;
};

OPTBENCH_VECTORISED UpdateCounts count_updates(std::span<const float> before,
                                               const Estimates& after) {
  int64_t asked = 0;
  int64_t visible = 0;
  for (size_t i = 0; i < before.size(); ++i) {
    const double update = std::fabs(after.value[i] - before[i]);
    asked += update > 0 ? 1 : 0;
    visible += update > after.bound[i] ? 1 : 0;
  }
  return {asked, visible};
}

struct Tally {
  double worst = 0;
  int64_t unbounded = 0;
  bool decay_seen = false;
  UpdateCounts updates;

  void add(const Tally& other) {
    worst = std::max(worst, other.worst);
    unbounded += other.unbounded;
    decay_seen = decay_seen || other.decay_seen;
    updates = {updates.asked + other.updates.asked, updates.visible + other.updates.visible};
  }
};

// One thread's share of the results, and its scratch space.
struct ThreadTally : Tally {
  TileEstimates tile{};
  Estimates param{};
  std::vector<uint8_t> wrong;  // of the current slice; empty while none is
};

// Judges the elements of one tile of a slice.
class TileJudge {
 public:
  TileJudge(const StepHeader& header, const StepSlice& slice, const PerSlot<float>& tensor_amax,
            const StepBound& bound, ThreadTally& tally, Mismatches& mismatches)
      : header_(header),
        slice_(slice),
        storage_(slice.tensor->storage),
        tensor_amax_(tensor_amax),

        bound_(bound),
        tally_(tally),
        mismatches_(mismatches) {}

  // Gives the number of values that it compared.
  int64_t judge(size_t begin) {
    begin_ = begin;
    count_ = std::min(kTileLength, slice_.range.length - begin);
    const Slot weight = storage_.weight();
    TileEstimates& tile = tally_.tile;
    const Slot first = storage_.has(Slot::exp_avg) ? Slot::exp_avg : Slot::momentum_buffer;
    bound_.estimate(tile_inputs(storage_, slice_.grad, slice_.before, begin), tile);

    const bool judges_param = weight == Slot::master && !param_is_cast_of_stored(storage_);
    if (judges_param) tally_.param = tile.weight;
    int64_t compared = judge_slot(first, tile.first);
    compared += judge_slot(Slot::exp_avg_sq, tile.second);
    compared += judge_slot(Slot::max_exp_avg_sq, tile.second_max);
    compared += judge_slot(weight, tile.weight);
    if (judges_param) compared += judge_slot(Slot::param, tally_.param);
    note_what_is_visible(storage_.has(first));
    return compared;
  }

 private:
  std::span<const float> part(std::span<const float> values) const {
    return values.subspan(begin_, count_);
  }

  void widen(Slot slot, Estimates& estimates) const {
    widen_for_storage(storage_.format(slot), slice_.tensor->arithmetic, slot,
                      part(slice_.after[slot]), tensor_amax_[slot], estimates);
  }

  int64_t judge_slot(Slot slot, Estimates& estimates) {
    if (!storage_.has(slot)) return 0;
    widen(slot, estimates);
    const std::span<const float> actual = part(slice_.after[slot]);
    auto compared = static_cast<int64_t>(count_);
    if (count_beyond(estimates, actual, std::min(tally_.worst, 1.0)) == 0) return compared;
    Estimates decayed = tally_.tile.decayed_weight;
    if (slot == Slot::param || slot == Slot::master) widen(slot, decayed);
    int64_t wrong = 0;
    Failure first;
    for (size_t i = 0; i < count_; ++i) {
      const std::optional<double> ratio = error_ratio(slot, estimates, decayed, i, actual[i]);
      if (!ratio) {
        ++tally_.unbounded;
        --compared;
        continue;
      }
      tally_.worst = std::max(tally_.worst, *ratio);
      if (*ratio <= 1) continue;
      tally_.wrong.resize(slice_.range.length);
      tally_.wrong[begin_ + i] = 1;
      if (wrong++ == 0) {
        first =
            failure_at(header_, slice_, name_of(slot), begin_ + i, estimates.value[i], actual[i]);
        first.bound = estimates.bound[i];
      }
    }
    if (wrong > 0) mismatches_.add_wrong(slice_.index, wrong, first);
    return compared;
  }

  static double ratio_to(const Estimates& estimates, size_t i, double actual) {
    const double ratio = std::fabs(actual - estimates.value[i]) / estimates.bound[i];
    if (std::isnan(ratio)) return kInfinity;
    return ratio;
  }

  // The arithmetic may make eps zero, and leave no bound. But eps is there to keep a weight finite.
  bool loses_eps(size_t i, float weight) const {
    const double most = traits(slice_.tensor->arithmetic.math).max;
    return !std::isfinite(weight) && bound_.eps() > 0 && tally_.tile.first_peak[i] <= most &&
           tally_.tile.second_peak[i] <= most && slice_.tensor->arithmetic.math == DType::fp16;
  }

  // The error over its bound, never NaN; empty where no bound exists.
  std::optional<double> error_ratio(Slot slot, const Estimates& estimates, const Estimates& decayed,
                                    size_t i, float actual) const {
    const double expected = estimates.value[i];
    const SlotFormat& format = storage_.format(slot);
    const bool saturates = format.dtype == DType::fp8;
    if (!std::isfinite(expected)) {
      // Honest orders of operations disagree on infinity against NaN, but never give a number.
      if (saturates && std::isinf(expected)) return std::nullopt;
      return std::isfinite(actual) ? kInfinity : 0;
    }
    double ratio = ratio_to(estimates, i, actual);
    const TileEstimates& tile = tally_.tile;
    const double math_max = traits(slice_.tensor->arithmetic.math).max;
    const double correction = bound_.second_correction();
    const bool is_weight = slot == Slot::param || slot == Slot::master;
    if (is_weight && tile.second_peak[i] * correction > math_max)
      ratio = std::min(ratio, ratio_to(decayed, i, actual));
    if (is_weight && std::isinf(tile.second_peak[i]))
      ratio = ratio_to(decayed, i, actual);
    else if (!std::isfinite(estimates.bound[i]))
      return is_weight && loses_eps(i, actual) ? std::optional(kInfinity) : std::nullopt;
    if (ratio <= 1) return ratio;

    const double peak = slot == Slot::exp_avg_sq || slot == Slot::max_exp_avg_sq
                            ? tile.second_peak[i]
                            : tile.first_peak[i];
    const double stored_max =
        format.scaled ? math_max : std::min(math_max, traits(format.dtype).max);
    const bool may_overflow =
        peak > math_max || std::fabs(expected) + estimates.bound[i] > stored_max;
    if (may_overflow && std::isinf(actual) && (actual > 0) == (expected > 0)) return 0;
    if (may_overflow && saturates) return std::nullopt;
    return ratio;
  }

  void note_what_is_visible(bool has_first) {
    const std::span<const float> weights = part(slice_.before[storage_.weight()]);
    const UpdateCounts updates = count_updates(weights, tally_.tile.weight);
    tally_.updates.asked += updates.asked;
    tally_.updates.visible += updates.visible;
    tally_.decay_seen =
        tally_.decay_seen ||
        count_visible(bound_.decay_in_weight(), weights, tally_.tile.weight) > 0 ||
        (has_first && count_visible(bound_.decay_in_first(), weights, tally_.tile.first) > 0);
  }

  const StepHeader& header_;
  const StepSlice& slice_;
  const Storage& storage_;
  const PerSlot<float>& tensor_amax_;

  const StepBound& bound_;
  ThreadTally& tally_;
  Mismatches& mismatches_;
  size_t begin_ = 0;
  size_t count_ = 0;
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
    if (layout_.is_foreign)
      exact_.compare(header, "skipped", header.skipped ? 1 : 0, header.report.skipped ? 1 : 0);

    for (const Hyperparameters& group : header.groups) {
      decay_asked_ = decay_asked_ || group.weight_decay > 0;
    }
  }

  void survey(const StepHeader& /*header*/, const StepSlice& slice) override {
    maxima_.raise(slice, slice.after);
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    const Storage& storage = slice.tensor->storage;
    for (const Slot slot : {Slot::param, storage.weight()}) {
      if (layout_.is_foreign && !slice.initial_weights.empty() &&
          (slot == Slot::param || storage.format(slot).lossless()))
        exact_.compare(header, slice, slot, slice.initial_weights, slice.before[slot], "initial ");
    }
    if (!is_updated(header, slice)) {
      bool changed = false;
      for (const Slot slot : kSlots)
        changed |= exact_.compare(header, slice, slot, slice.before[slot], slice.after[slot]);
      if (changed) evidence_.add(header, slice, {}, {});
      return;
    }
    ThreadTally& tally = tallies_[slice.thread];
    tally.wrong.clear();
    const subject::Arithmetic& arithmetic = slice.tensor->arithmetic;
    const StepBound bound(update_of(header, slice), arithmetic.math, arithmetic.scaling);
    TileJudge tile(header, slice, maxima_.of(slice), bound, tally, bounded_);
    int64_t compared = 0;
    for (size_t begin = 0; begin < slice.range.length; begin += kTileLength)
      compared += tile.judge(begin);
    bounded_.add_compared(compared);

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
    CheckResult result = judge("step", all.worst, 1, bounded.compared);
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
    const bool stands_alone = layout_.is_recorded || layout_.is_foreign;
    if (stands_alone && result.status == Status::pass && all.updates.asked > 0 &&
        all.updates.visible == 0 && !is_stochastic_) {
      result.status = Status::skip;
      result.reason = "no weight's update is larger than its bound";
    }
    findings.checks.push_back(result);
    if (bounded.compared > 0) warn(all, findings.warnings);
  }

 private:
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

  void warn(const Tally& all, std::vector<std::string>& warnings) const {
    const auto& [worst, unbounded, decay_seen, updates] = all;
    if (decay_asked_ && !decay_seen) {
      warnings.emplace_back(
          "weight decay not verified: it is smaller than the step bound everywhere");
    }
    if (2 * updates.visible < updates.asked) {
      const char* fate = is_stochastic_ ? "move only by chance" : "cannot move";
      warnings.push_back(
          fmt::format("{}% of weights {}: their updates are smaller than the step bound",
                      100 * (updates.asked - updates.visible) / updates.asked,
                      may_underflow_ ? "were not verified" : fate));
    }
    if (unbounded > 0) {
      warnings.push_back(
          fmt::format("{} had no step bound: they overflow, or divide by almost zero",
                      counted(unbounded, "value")));
    }
  }

  const RunLayout& layout_;
  ParamCast& cast_;
  TensorMaxima maxima_;
  std::vector<ThreadTally> tallies_;
  bool decay_asked_ = false;
  bool is_stochastic_ = false;  // some weight is rounded so
  bool may_underflow_ = false;  // which widens the bound far beyond a weight's spacing
  Mismatches bounded_;
  Mismatches exact_;
  Evidence evidence_;
};

}  // namespace

std::unique_ptr<Check> make_step_check(const RunLayout& layout, ParamCast& cast) {
  return std::make_unique<StepCheck>(layout, cast);
}

}  // namespace optbench::verify
