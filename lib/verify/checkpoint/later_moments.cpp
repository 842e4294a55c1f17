// Over n updates, a second moment keeps at least b2^n of its earlier value v0. What the gradients
// add to the two moments, m - b1^n m0 and v - b2^n v0, are themselves the moments of n updates from
// zero, so they obey the limit on |m| / sqrt(v) in moment_limits.cpp. A moment that was reset or
// swapped breaks one of the two limits, until v has forgotten it.
#include "lib/verify/checkpoint/later_moments.h"

#include <fmt/format.h>

#include <cmath>
#include <set>

#include "lib/core/host/vectorised.h"
#include "lib/core/text.h"
#include "lib/reference/rounding.h"
#include "lib/verify/checkpoint/moment_limits.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {
namespace {

using subject::SavedArray;
using subject::Stretch;
using Floats = std::span<const float>;

// A v that was reset falls below its limit only where it is now under this share of what it was.
constexpr float kLeastShareThatShows = 0.1F;
// Under this share, the limits would pass two runs that have nothing to do with each other.
constexpr float kLeastShareThatTies = 1e-3F;

// The element that is furthest past a limit.
struct Breach {
  float excess = 0;
  int64_t index = 0;
  float before = 0;
  float after = 0;
};

// The limits over n updates, for one rounding of the state.
struct StepLimits {
  float second_decay = 0;  // the least share of v that is left
  float floor = 0;
  float first_decay = 0;  // the share of m that is left, and how far rounding may move that
  float first_slack = 0;
  float ratio = 0;  // on what the gradients add: |m - first_decay m0| / sqrt(v - second_decay v0)
};

// Whether fp32 state was kept in bf16 is known only at the end of the pass, so the pass applies the
// limits of both: [0] are those of the declared format, and [1] those of bf16.
template <class T>
using ByGrid = std::array<T, 2>;

// A second moment of one tensor, and the first moment that goes with it, if the limits cover one.
struct Sequel {
  ArrayPair second;
  std::optional<ArrayPair> first;
  int64_t updates = 0;
  int cover = 1;
  ByGrid<StepLimits> limits = {};
  bool may_be_another_rule = false;
};

struct SequelSurvey {
  std::vector<ArraySurvey> arrays;  // v before and after, and then m
  ByGrid<Breach> fall;
  ByGrid<Breach> jump;

  void add(const SequelSurvey& later) {
    arrays.resize(later.arrays.size());
    for (size_t lane = 0; lane < arrays.size(); ++lane) arrays[lane].add(later.arrays[lane]);
    for (size_t grid = 0; grid < 2; ++grid) {
      if (later.fall[grid].excess > fall[grid].excess) fall[grid] = later.fall[grid];
      if (later.jump[grid].excess > jump[grid].excess) jump[grid] = later.jump[grid];
    }
  }
};

OPTBENCH_VECTORISED void measure_falls(const StepLimits limits, Floats before, const float* after,
                                       float* __restrict excess) {
  for (size_t i = 0; i < before.size(); ++i)
    excess[i] = std::max(limits.second_decay * before[i] - limits.floor - after[i], 0.0F);
}

// `lanes` are v before and after, and then m.
OPTBENCH_VECTORISED void measure_jumps(const StepLimits limits, const std::vector<Floats>& lanes,
                                       float* __restrict excess) {
  const float* v0 = lanes[0].data();
  const float* v = lanes[1].data();
  const float* m0 = lanes[2].data();
  const float* m = lanes[3].data();
  for (size_t i = 0, end = lanes[0].size(); i < end; ++i) {
    const float added = std::max(v[i] - limits.second_decay * v0[i], 0.0F) + limits.floor;
    const float most = limits.first_slack * std::fabs(m0[i]) + limits.ratio * std::sqrt(added);
    excess[i] = std::max(std::fabs(m[i] - limits.first_decay * m0[i]) - most, 0.0F);
  }
}

Breach largest_breach(Floats excess, Floats before, Floats after, int64_t first, int spacing) {
  const float largest = reference::largest_finite_magnitude(excess);
  if (largest == 0) return {};
  const auto at = static_cast<size_t>(std::ranges::find(excess, largest) - excess.begin());
  return {largest, first + static_cast<int64_t>(at) * spacing, before[at], after[at]};
}

Breach largest_fall(const StepLimits& limits, Floats before, Floats after, int64_t first,
                    int spacing) {
  std::vector<float> excess(before.size());
  measure_falls(limits, before, after.data(), excess.data());
  return largest_breach(excess, before, after, first, spacing);
}

SequelSurvey survey_sequel(const Sequel& sequel, const Stretch& stretch) {
  SequelSurvey survey;
  const std::vector<Floats>& lanes = stretch.lanes;
  for (const Floats values : lanes) survey.arrays.push_back(survey_of(values, stretch.first));
  for (size_t grid = 0; grid < 2 && sequel.cover != kPerTensor; ++grid) {
    const StepLimits& limits = sequel.limits[grid];
    const int cover = sequel.cover;
    survey.fall[grid] = cover == 1 ? largest_fall(limits, lanes[0], lanes[1], stretch.first, 1)
                                   : largest_fall(limits, maxima_of(lanes[0], cover),
                                                  maxima_of(lanes[1], cover), stretch.first, cover);
    if (sequel.first) {
      std::vector<float> excess(lanes[0].size());
      measure_jumps(limits, lanes, excess.data());
      survey.jump[grid] = largest_breach(excess, lanes[2], lanes[3], stretch.first, 1);
    }
    // What the narrower limits admit, the wider ones do too.
    if (survey.fall[grid].excess == 0 && survey.jump[grid].excess == 0) break;
  }
  return survey;
}

StepLimits limits_over(const Sequel& sequel, double beta2, const std::optional<MomentPair>& pair,
                       DType grid) {
  const auto n = static_cast<double>(sequel.updates);
  const SlotFormat& format = sequel.second.second->format;
  const double error = error_of_update(grid, format.scaled && sequel.second.first->format.scaled);
  // Each update may lose the whole of a value that is below plain fp16's normal range.
  const double lost = grid == DType::fp16 && !format.scaled ? 0x1p-14 : 0;
  StepLimits limits{
      static_cast<float>(std::pow(beta2 * (1 - error), n) * (1 - kOnePassThroughBf16)),
      underflow_floor(format, beta2) + static_cast<float>(lost)};
  if (!sequel.first || !pair) return limits;
  const double decay = std::pow(pair->beta1, n);
  limits.first_decay = static_cast<float>(decay);
  limits.first_slack = static_cast<float>(
      std::pow(pair->beta1 * (1 + error), n) * (1 + kOnePassThroughBf16) - decay);
  limits.ratio = static_cast<float>(pair->ratio_limit(sequel.updates, grid));
  return limits;
}

bool is_plain_pair(const ArrayPair& pair) {
  return pair.second != nullptr && pair.first->length() == pair.second->length() &&
         !pair.first->format.scaled && !pair.second->format.scaled;
}

// Empty unless the array is a second moment that decays by a fixed beta, or never falls.
std::optional<Sequel> sequel_of(const ArrayPair& arrays, const subject::SavedGroup& group,
                                const subject::SavedGroup& later_group, int64_t updates) {
  const RuleSpec& rule = rule_of(group.values);
  const auto moment = std::ranges::find(rule.slots, arrays.first->slot, &SlotSpec::slot);
  if (moment == rule.slots.end() || moment->order != 2 || moment->span != SlotSpec::Span::weight)
    return std::nullopt;
  const int64_t count = arrays.tensors.first->count.value_or(0);
  double beta2 = moment->beta.empty() ? 1 : group.values[moment->beta];
  // A debiased average is v / (1 - beta^t), so it also falls as that divisor rises.
  if (moment->is_debiased && updates > 0)
    beta2 *= std::pow((1 - std::pow(beta2, static_cast<double>(count))) /
                          (1 - std::pow(beta2, static_cast<double>(count + updates))),
                      1 / static_cast<double>(updates));
  Sequel sequel{arrays, std::nullopt, updates,
                cover_of(arrays.first->format, arrays.second->format)};
  const std::optional<MomentPair> pair = moment_pair(*arrays.tensors.first, group);
  const std::optional<MomentPair> later_pair = moment_pair(*arrays.tensors.second, later_group);
  sequel.may_be_another_rule = !group.foreign_keys.empty();
  if (pair && later_pair && pair->second == arrays.first && pair->has_fixed_beta1 &&
      pair->beta1 == later_pair->beta1 && !pair->is_debiased) {
    const ArrayPair first{arrays.tensors, pair->first,
                          arrays.tensors.second->find(pair->first->key)};
    if (is_plain_pair(arrays) && is_plain_pair(first)) sequel.first = first;
  }
  DType declared = DType::fp32;
  for (const ArrayPair& both : {arrays, sequel.first.value_or(arrays)}) {
    for (const SavedArray* array : {both.first, both.second}) {
      if (!array->format.scaled) declared = coarser(declared, array->format.dtype);
    }
  }
  sequel.limits = {
      limits_over(sequel, beta2, pair, declared),
      limits_over(sequel, beta2, pair, declared == DType::fp32 ? DType::bf16 : declared)};
  return sequel;
}

void judge_sequel(const Sequel& sequel, const subject::Bundle& bundle, const SequelSurvey& survey,
                  CheckpointDifference& found) {
  if (survey.arrays.empty()) return;
  size_t grid = 0;
  for (size_t lane = 0; lane < bundle.size(); ++lane) {
    if (grid_of(*bundle[lane].array, survey.arrays[lane]) == DType::bf16) grid = 1;
  }
  const StepLimits& limits = sequel.limits.at(grid);
  const Breach fall = sequel.cover != kPerTensor
                          ? survey.fall.at(grid)
                          : largest_fall(limits, {&survey.arrays[0].largest, 1},
                                         {&survey.arrays[1].largest, 1}, 0, 1);
  const std::string span = counted(sequel.updates, "update");
  const auto blame = [&](StateDifference difference) {
    if (!sequel.may_be_another_rule) return found.add(std::move(difference));
    add_once("the moments break their rule's limits, but their group's keys may mean another rule",
             found.doubts);
  };
  if (fall.excess > 0) {
    blame(sequel.second.difference(
        "reset",
        fmt::format("fell from {:.4g} to {:.4g} at element {}, and {} cannot take it below "
                    "{:.4g}: it was reset, or is of another tensor or run",
                    fall.before, fall.after, fall.index, span, limits.second_decay * fall.before)));
  } else if (const Breach& jump = survey.jump.at(grid); jump.excess > 0 && sequel.first) {
    blame(sequel.first->difference(
        "changed",
        fmt::format(
            "went from {:.4g} to {:.4g} at element {} in {}, which no gradients can do that "
            "fit its second moment: it was reset, or is of another tensor or run",
            jump.before, jump.after, jump.index, span)));
  }
}

// Says where the limits could show nothing.
void note_reach(const Pairing& pairing, std::span<const Sequel> sequels,
                CheckpointDifference& found) {
  float remembered = 1;
  std::set<const subject::SavedTensor*> judged;
  for (const Sequel& sequel : sequels) {
    remembered = std::min(remembered, sequel.limits[0].second_decay);
    judged.insert(sequel.second.tensors.first);
  }
  std::vector<std::string> unjudged;
  for (const TensorPair& pair : pairing.states) {
    if (!judged.contains(pair.first)) unjudged.push_back(pair.name());
  }
  if (sequels.empty()) {
    found.doubts.emplace_back("no limit ties this rule's state to an earlier step's");
  } else if (!unjudged.empty()) {
    found.doubts.push_back("no limit ties the state of " + tensors_in_words(unjudged) +
                           " to an earlier step's");
  }
  if (remembered >= kLeastShareThatShows) return;
  (remembered < kLeastShareThatTies ? found.doubts : found.notes)
      .push_back(
          fmt::format("the later second moments need keep only {:.1g} of the earlier, so a reset "
                      "or a swap may not show; compare checkpoints that are nearer",
                      remembered));
}

}  // namespace

void check_later_moments(subject::Checkpoint& earlier, subject::Checkpoint& later,
                         const Pairing& pairing, int64_t steps, ThreadPool& pool,
                         CheckpointDifference& found) {
  std::vector<Sequel> sequels;
  std::vector<subject::Bundle> bundles;
  for (const ArrayPair& arrays : pairing.arrays) {
    const auto& [before, after] = arrays.tensors;
    const int64_t updates = before->count && after->count ? *after->count - *before->count : steps;
    if (!before->group || !after->group || updates < 0 ||
        arrays.first->length() != arrays.second->length())
      continue;
    const std::optional<Sequel> sequel =
        sequel_of(arrays, earlier.index().groups.at(*before->group),
                  later.index().groups.at(*after->group), updates);
    if (!sequel) continue;
    sequels.push_back(*sequel);
    subject::Bundle& bundle =
        bundles.emplace_back(subject::Bundle{{&earlier, arrays.first}, {&later, arrays.second}});
    if (sequel->first)
      bundle.insert(bundle.end(),
                    {{&earlier, sequel->first->first}, {&later, sequel->first->second}});
  }
  const auto surveys = subject::measure_bundles(bundles, pool, [&](const Stretch& stretch) {
    return survey_sequel(sequels[stretch.bundle], stretch);
  });
  for (size_t at = 0; at < sequels.size(); ++at)
    judge_sequel(sequels[at], bundles[at], surveys[at], found);
  note_reach(pairing, sequels, found);
}

}  // namespace optbench::verify
