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
    bound_.estimate(tile_inputs(storage_, slice_.grad, slice_.before, begin), tile);
    if (slice_.tensor->arithmetic.sparse) {
      widen_for_sparse(weight, tile.weight);
      widen_for_sparse(storage_.first_moment(), tile.moments[0]);
    }

    const bool judges_param = weight == Slot::master && !param_is_cast_of_stored(storage_);
    if (judges_param) tally_.param = tile.weight;
    int64_t compared = 0;
    for (size_t k = 0; k < moments_.size(); ++k)
      compared += judge_slot(moments_[k].slot, tile.moments.at(k));
    if (storage_.rule().reach == Reach::matrix) return compared;
    compared += judge_slot(weight, tile.weight);
    if (judges_param) compared += judge_slot(Slot::param, tally_.param);
    note_what_is_visible();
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

  void widen_for_sparse(Slot slot, Estimates& estimates) const {
    const reference::Update update = update_of(header_, slice_);
    for (size_t i = 0; i < count_; ++i)
      estimates.bound[i] +=
          sparse_error(update, slice_.tensor->arithmetic, slot, std::fabs(estimates.value[i]), 1);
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
    std::vector<Estimates> others;
    if (is_weight(slot)) others = bound_.other_weights(tally_.tile);
    for (Estimates& window : others) widen(slot, window);
    int64_t wrong = 0;
    Failure first;
    for (size_t i = 0; i < count_; ++i) {
      std::optional<double> ratio = error_ratio(slot, estimates, others, i, actual[i]);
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
    bool has_narrow_moment = false;
    PerMoment<double> stored{};
    for (size_t k = 0; k < moments_.size(); ++k) {
      if (!storage_.has(moments_[k].slot)) continue;
      has_narrow_moment = has_narrow_moment || !storage_.format(moments_[k].slot).lossless();
      stored.at(k) = slice_.after[moments_[k].slot][begin_ + i];
    }
    if (!may_use_stored_ || !is_weight(slot) || !has_narrow_moment) return std::nullopt;
    const StepBound::Shift shift = bound_.shift_from_stored(tally_.tile, i, stored);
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

  // The error over its bound, never NaN; empty where no bound exists.
  std::optional<double> error_ratio(Slot slot, const Estimates& estimates,
                                    const std::vector<Estimates>& others, size_t i,
                                    float actual) const {
    const double expected = estimates.value[i];
    const SlotFormat& format = storage_.format(slot);
    const bool saturates = traits(format.dtype).saturates;
    if (!std::isfinite(expected)) {
      // Honest orders of operations disagree on infinity against NaN, but never give a number.
      if (saturates && std::isinf(expected)) return std::nullopt;
      // A codebook has no NaN. The weight still shows one, since it is computed before the store.
      if (format.codebook && std::isfinite(actual)) return std::nullopt;
      return std::isfinite(actual) ? kInfinity : 0;
    }
    if (!std::isfinite(estimates.bound[i])) {
      const bool breaks_promise =
          is_weight(slot) && !std::isfinite(actual) && bound_.must_stay_finite(tally_.tile, i);
      return breaks_promise ? std::optional(kInfinity) : std::nullopt;
    }
    double ratio = ratio_to(estimates, i, actual);
    for (const Estimates& window : others) ratio = std::min(ratio, ratio_to(window, i, actual));
    if (ratio <= 1) return ratio;

    const double math_max = traits(slice_.tensor->arithmetic.math).max;
    const double stored_max =
        format.scaled ? math_max : std::min(math_max, traits(format.dtype).max);
    const bool may_overflow =
        estimates.peak[i] > math_max || std::fabs(expected) + estimates.bound[i] > stored_max;
    if (may_overflow && std::isinf(actual) && (actual > 0) == (expected > 0)) return 0;
    // A moment that overflows makes the update infinite, which takes the weight the update's way.
    if (is_weight(slot) && estimates.peak[i] > math_max && std::isinf(actual) &&
        (actual > 0) == (expected > tally_.tile.inputs.weight[i]))
      return 0;
    if (may_overflow && saturates) return std::nullopt;
    return ratio;
  }

  UpdateCounts count_accumulated_updates() const {
    // A compensated weight does not exist before the first update.
    const Slot slot =
        header_.steps[slice_.range.tensor] > 1 ? storage_.accumulator() : storage_.weight();
    return count_updates(part(slice_.before[slot]), tally_.tile.of(storage_, slot));
  }

  void note_what_is_visible() {
    const std::span<const float> weights = part(slice_.before[storage_.weight()]);
    const UpdateCounts updates = count_accumulated_updates();
    tally_.updates.asked += updates.asked;
    tally_.updates.visible += updates.visible;
    const StepBound::Decay decay = bound_.decay();
    tally_.decay_seen = tally_.decay_seen ||
                        count_visible(decay.in_weight, weights, tally_.tile.weight) > 0 ||
                        (storage_.has(storage_.first_moment()) &&
                         count_visible(decay.in_moment, weights, tally_.tile.moments[0]) > 0);
    tally_.decay_seen = tally_.decay_seen || bound_.shows_decay(tally_.tile);
    for (size_t i = 0; i < count_ && !tally_.eps_seen; ++i)
      tally_.eps_seen = bound_.shows_eps(tally_.tile, i);
  }

  const StepHeader& header_;
  const StepSlice& slice_;
  const Storage& storage_;
  const std::vector<SlotSpec>& moments_ = storage_.rule().slots;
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
  const auto bound =
      make_step_bound(measured_update_of(header, slice), arithmetic.math, arithmetic.scaling);
  if (const std::string_view why = bound->why_unbounded(); !why.empty())
    tally.unjudged[why].insert(slice.tensor->name);
  TileJudge tile(header, slice, tensor_amax, may_use_stored, *bound, tally, mismatches);
  int64_t compared = 0;
  for (size_t begin = 0; begin < slice.range.length; begin += kTileLength)
    compared += tile.judge(begin);
  mismatches.add_compared(compared);
}

}  // namespace optbench::verify
