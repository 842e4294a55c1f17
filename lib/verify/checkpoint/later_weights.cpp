#include "lib/verify/checkpoint/later_weights.h"

#include <fmt/format.h>

#include <cmath>

#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/checkpoint/moment_limits.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {
namespace {

// The most that the updates between the two can add up to, as the RMS over a tensor whose weights
// have at most that RMS. Empty where no limit holds for each element, or the lr between is unknown.
std::optional<double> farthest_move(const ArrayPair& weights, const subject::SavedGroup& before,
                                    const subject::SavedGroup& after, double weight_rms) {
  const subject::SavedTensor& tensor = *weights.tensors.first;
  const std::optional<int64_t>& end = weights.tensors.second->count;
  const std::optional<MomentPair> pair = moment_pair(tensor, before);
  if (before.values.algorithm != Algorithm::adam || !before.foreign_keys.empty() || !pair ||
      pair->cover() != 1 || !tensor.count || !end || *end < *tensor.count ||
      (!before.peak_lr && before.values.lr != after.values.lr))
    return std::nullopt;
  const double lr = std::max(
      {before.values.lr, after.values.lr, before.peak_lr.value_or(0), after.peak_lr.value_or(0)});
  // The second moment's bias correction only shortens a step, and the first's lengthens it most at
  // the start. State that is saved as fp32 may have been kept in bf16.
  const double direction = pair->ratio_limit(*end, DType::bf16) /
                           (1 - std::pow(pair->beta1, static_cast<double>(*tensor.count) + 1));
  const double decay = std::max(before.values.weight_decay, after.values.weight_decay);
  const double rounding = 2 * unit_roundoff(weights.second->format.dtype);
  return static_cast<double>(*end - *tensor.count) *
         (lr * direction + (lr * decay + rounding) * weight_rms);
}

}  // namespace

void check_later_weights(const subject::CheckpointIndex& earlier,
                         const subject::CheckpointIndex& later, const Pairing& pairing,
                         std::span<const ArrayComparison> comparisons,
                         CheckpointDifference& found) {
  std::vector<std::string> unjudged;
  for (size_t at = 0; at < comparisons.size(); ++at) {
    const ArrayPair& pair = pairing.arrays[at];
    const auto& [before, after] = pair.tensors;
    const ArraySurvey& values = comparisons[at].second;
    if (pair.first != before->weight() || values.count == 0) continue;
    const double moved =
        std::sqrt(comparisons[at].error_squares / static_cast<double>(values.count));
    const std::optional<double> most =
        before->group && after->group
            ? farthest_move(pair, earlier.groups.at(*before->group), later.groups.at(*after->group),
                            values.rms() + moved)
            : std::nullopt;
    if (!most) {
      unjudged.push_back(pair.tensors.name());
    } else if (moved > *most) {
      found.add(pair.difference(
          "changed", fmt::format("has moved by {:.3g} (RMS), and the steps between can move it by "
                                 "{:.3g} at most: it was not loaded, or is of another run",
                                 moved, *most)));
    }
  }
  if (!unjudged.empty())
    found.not_compared.push_back("how far the weights moved, for " + tensors_in_words(unjudged));
}

}  // namespace optbench::verify
