#include "lib/verify/bounds/slice_judge.h"

#include <cmath>

#include "lib/core/host/vectorised.h"
#include "lib/reference/rounding.h"
#include "lib/verify/bounds/storage_bound.h"
#include "lib/verify/param_cast.h"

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

// Judges the elements of one tile of a slice.
class TileJudge {
 public:
  TileJudge(const StepHeader& header, const StepSlice& slice, const PerSlot<float>& tensor_amax,
            bool may_use_stored, const StepBound& bound, ThreadTally& tally, Mismatches& mismatches)
      : header_(header),
        slice_(slice),
        storage_(slice.tensor->storage),
        tensor_amax_(tensor_amax),
        may_use_stored_(may_use_stored),
        bound_(bound),
        tally_(tally),
        mismatches_(mismatches) {}

  // Gives the number of values that it compared.
  int64_t judge(size_t begin) {
    begin_ = begin;
    count_ = std::min(kTileLength, slice_.range.length - begin);
    const Slot weight = storage_.weight();
    TileEstimates& tile = tally_.tile;
    const Slot first = first_moment_of(storage_);
    bound_.estimate(tile_inputs(storage_, slice_.grad, slice_.before, begin), tile);
    if (const std::optional<subject::SparseTerms>& terms = slice_.tensor->arithmetic.sparse) {
      widen_for_sparse(weight, *terms, tile.weight);
      widen_for_sparse(first, *terms, tile.first);
    }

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

  void widen_for_sparse(Slot slot, const subject::SparseTerms& terms, Estimates& estimates) const {
    for (size_t i = 0; i < count_; ++i)
      estimates.bound[i] += bound_.of_sparse_terms(slot, terms, std::fabs(estimates.value[i]), 1);
  }

  int64_t judge_slot(Slot slot, Estimates& estimates) {
    if (!storage_.has(slot)) return 0;
    widen(slot, estimates);
    const std::span<const float> actual = part(slice_.after[slot]);
    auto compared = static_cast<int64_t>(count_);
    // The screen multiplies and the closer look divides. Without the margin for their roundings,
    // the last bit of the worst ratio would depend on which thread met which tile first.
    const double seen = std::min(tally_.worst, 1.0) * (1 - 0x1p-50);
    if (count_beyond(estimates, actual, seen) == 0) return compared;
    Estimates decayed = tally_.tile.decayed_weight;
    if (slot == Slot::param || slot == Slot::master) widen(slot, decayed);
    int64_t wrong = 0;
    Failure first;
    for (size_t i = 0; i < count_; ++i) {
      std::optional<double> ratio = error_ratio(slot, estimates, decayed, i, actual[i]);
      if (ratio > 1) ratio = ratio_from_stored(slot, estimates, i, actual[i]).value_or(*ratio);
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

  // Another optimizer may narrow a moment first. The stored ones are judged too, so this is a
  // second narrow window, and no wider bound. Empty unless the weight is in it.
  std::optional<double> ratio_from_stored(Slot slot, const Estimates& estimates, size_t i,
                                          float actual) {
    const auto is_narrow = [&](Slot moment) {
      return storage_.has(moment) && !storage_.format(moment).lossless();
    };
    if (!may_use_stored_ || (slot != Slot::param && slot != Slot::master) ||
        std::none_of(kMoments.begin(), kMoments.end(), is_narrow))
      return std::nullopt;
    const auto stored = [&](Slot moment, Slot otherwise) -> double {
      const Slot held = storage_.has(moment) ? moment : otherwise;
      return storage_.has(held) ? slice_.after[held][begin_ + i] : 0;
    };
    const StepBound::Shift shift =
        bound_.shift_from_stored(tally_.tile, i, stored(Slot::exp_avg, Slot::momentum_buffer),
                                 stored(Slot::max_exp_avg_sq, Slot::exp_avg_sq));
    // The shift may take a narrow weight into a coarser binade.
    const double value = estimates.value[i] + shift.value;
    const double growth = storage_.format(slot).lossless()
                              ? 1
                              : std::max(1.0, reference::binade(std::fabs(value)) /
                                                  reference::binade(std::fabs(estimates.value[i])));
    const double ratio = std::fabs(actual - value) / (estimates.bound[i] * growth + shift.bound);
    if (!(ratio <= 1) || !std::isfinite(growth)) return std::nullopt;
    ++tally_.from_stored;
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
    for (size_t i = 0; i < count_ && !tally_.eps_seen; ++i)
      tally_.eps_seen = bound_.shows_eps(tally_.tile, i);
  }

  const StepHeader& header_;
  const StepSlice& slice_;
  const Storage& storage_;
  const PerSlot<float>& tensor_amax_;
  bool may_use_stored_;
  const StepBound& bound_;
  ThreadTally& tally_;
  Mismatches& mismatches_;
  size_t begin_ = 0;
  size_t count_ = 0;
};

}  // namespace

void judge_slice(const StepHeader& header, const StepSlice& slice,
                 const PerSlot<float>& tensor_amax, bool may_use_stored, ThreadTally& tally,
                 Mismatches& mismatches) {
  tally.wrong.clear();
  const subject::Arithmetic& arithmetic = slice.tensor->arithmetic;
  const StepBound bound(update_of(header, slice), arithmetic.math, arithmetic.scaling);
  TileJudge tile(header, slice, tensor_amax, may_use_stored, bound, tally, mismatches);
  int64_t compared = 0;
  for (size_t begin = 0; begin < slice.range.length; begin += kTileLength)
    compared += tile.judge(begin);
  mismatches.add_compared(compared);
}

}  // namespace optbench::verify
