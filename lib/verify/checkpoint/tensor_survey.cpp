#include "lib/verify/checkpoint/tensor_survey.h"

#include <cmath>
#include <map>

#include "lib/core/host/vectorised.h"
#include "lib/reference/rounding.h"
#include "lib/step/checkpoint/side_by_side.h"
#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

using subject::Bundle;
using subject::SavedArray;
using subject::SavedTensor;
using subject::Stretch;
using Floats = std::span<const float>;

// Of some elements of one bundle, which holds those of a tensor's arrays that have one length.
struct BundleSurvey : TensorSurvey {
  void add(const BundleSurvey& later) {
    arrays.resize(later.arrays.size());
    for (size_t lane = 0; lane < arrays.size(); ++lane) arrays[lane].add(later.arrays[lane]);
    add_joint(later, *this);
  }

  static void add_joint(const TensorSurvey& later, TensorSurvey& sum) {
    if (later.worst.ratio > sum.worst.ratio) sum.worst = later.worst;
    sum.underflowed += later.underflowed;
    sum.stalled += later.stalled;
    sum.direction_squares += later.direction_squares;
    if (!later.cast) return;
    const int64_t differing = later.cast->differing + (sum.cast ? sum.cast->differing : 0);
    if (!sum.cast || later.cast->excess > sum.cast->excess) sum.cast = later.cast;
    sum.cast->differing = differing;
  }
};

// Sets each quotient to (|m| - taken) / (scale * sqrt(v + floor) + eps).
OPTBENCH_VECTORISED void divide_by_roots(Floats m, Floats v, float taken, float floor, float scale,
                                         float eps, float* __restrict quotients) {
  for (size_t i = 0; i < m.size(); ++i)
    quotients[i] = (std::fabs(m[i]) - taken) / (scale * std::sqrt(std::fabs(v[i]) + floor) + eps);
}

OPTBENCH_VECTORISED int64_t count_underflowed(Floats m, Floats v) {
  uint32_t count = 0;
  for (size_t i = 0; i < m.size(); ++i)
    count += static_cast<uint32_t>(v[i] == 0) & static_cast<uint32_t>(m[i] != 0);
  return count;
}

WorstRatio worst_ratio(const MomentPair& pair, Floats m, Floats v, int64_t first, int spacing) {
  std::vector<float> ratios(m.size());
  divide_by_roots(m, v, pair.first_floor(), pair.second_floor(), 1, 0, ratios.data());
  // A quotient may overflow, and one whose m is under its floor is negative.
  for (float& ratio : ratios) ratio = std::clamp(ratio, 0.0F, 0x1p127F);
  const float largest = reference::largest_finite_magnitude(ratios);
  const auto at = static_cast<size_t>(std::ranges::find(ratios, largest) - ratios.begin());
  if (at == ratios.size()) return {};
  return {largest, first + static_cast<int64_t>(at) * spacing, m[at], v[at]};
}

void survey_pair(const MomentPair& pair, int64_t count, Floats m, Floats v, int64_t first,
                 TensorSurvey& survey) {
  const int cover = pair.cover();
  if (cover == 1) survey.worst = worst_ratio(pair, m, v, first, 1);
  if (cover > 1)
    survey.worst = worst_ratio(pair, maxima_of(m, cover), maxima_of(v, cover), first, cover);
  survey.underflowed = count_underflowed(m, v);
  survey.stalled = count_stalled(
      v, pair.beta2, pair.second->format.dtype == DType::fp16 ? DType::fp16 : DType::bf16);

  const auto correction = [&](double beta) {
    return pair.is_debiased || count < 1 ? 1 : 1 - std::pow(beta, static_cast<double>(count));
  };
  const double c1 = correction(pair.beta1);
  std::vector<float> directions(m.size());
  divide_by_roots(m, v, 0, underflow_floor(SlotFormat{}, 0),
                  static_cast<float>(c1 / std::sqrt(correction(pair.beta2))),
                  static_cast<float>(c1 * pair.eps), directions.data());
  survey.direction_squares = sum_of_squares(directions);
}

// A narrow master is stored after the parameter was cast from its unrounded value, so the two may
// then differ by both roundings.
WorstCast survey_cast(const SavedArray& param, const SavedArray& master, Floats params,
                      Floats masters, int64_t first) {
  Storage storage;
  storage.slots[Slot::param] = param.format;
  storage.slots[Slot::master] = master.format;
  std::vector<float> casts(masters.size());
  reference::cast_to_param(storage, masters, casts);
  WorstCast worst;
  if (std::ranges::equal(casts, params)) return worst;
  const double relative =
      master.format.lossless()
          ? 0
          : 2 * (unit_roundoff(param.format.dtype) + 2 * unit_roundoff(master.format.dtype));
  for (size_t i = 0; i < casts.size(); ++i) {
    const double excess =
        std::fabs(double{params[i]} - casts[i]) - relative * std::fabs(double{masters[i]});
    if (!(excess > 0)) continue;
    ++worst.differing;
    if (excess > worst.excess)
      worst = {worst.differing, excess, first + static_cast<int64_t>(i), params[i], masters[i]};
  }
  return worst;
}

BundleSurvey survey_stretch(const SavedTensor& tensor, const std::optional<MomentPair>& pair,
                            const Bundle& bundle, const Stretch& stretch) {
  const auto values_of = [&](const SavedArray* array) {
    const auto lane = std::ranges::find(bundle, array, &subject::Lane::array);
    return lane == bundle.end() ? Floats()
                                : stretch.lanes[static_cast<size_t>(lane - bundle.begin())];
  };
  BundleSurvey survey;
  for (const Floats values : stretch.lanes)
    survey.arrays.push_back(survey_of(values, stretch.first));
  if (pair && !values_of(pair->first).empty())
    survey_pair(*pair, tensor.count.value_or(0), values_of(pair->first), values_of(pair->second),
                stretch.first, survey);
  const SavedArray* param = tensor.find(Slot::param);
  const SavedArray* master = tensor.find(Slot::master);
  // A split master is made from the parameter, so it cannot disagree with it.
  if (!values_of(param).empty() && !values_of(master).empty() && !master->format.split)
    survey.cast = survey_cast(*param, *master, values_of(param), values_of(master), stretch.first);
  return survey;
}

}  // namespace

std::vector<TensorSurvey> survey_tensors(subject::Checkpoint& checkpoint, ThreadPool& pool) {
  const subject::CheckpointIndex& index = checkpoint.index();
  std::vector<TensorSurvey> surveys(index.tensors.size());
  std::vector<Bundle> bundles;
  std::vector<size_t> owners;  // the tensor of each bundle
  for (size_t at = 0; at < surveys.size(); ++at) {
    const SavedTensor& tensor = index.tensors[at];
    surveys[at].arrays.resize(tensor.arrays.size());
    if (tensor.group) surveys[at].pair = moment_pair(tensor, index.groups.at(*tensor.group));
    std::map<int64_t, Bundle> by_length;
    for (const SavedArray& array : tensor.arrays)
      by_length[array.length()].push_back({&checkpoint, &array});
    for (const auto& entry : by_length) bundles.push_back(entry.second);
    owners.resize(bundles.size(), at);
  }
  const auto parts = subject::measure_bundles(bundles, pool, [&](const Stretch& stretch) {
    const size_t owner = owners[stretch.bundle];
    return survey_stretch(index.tensors[owner], surveys[owner].pair, bundles[stretch.bundle],
                          stretch);
  });
  for (size_t at = 0; at < parts.size(); ++at) {
    const SavedTensor& tensor = index.tensors[owners[at]];
    TensorSurvey& survey = surveys[owners[at]];
    for (size_t lane = 0; lane < parts[at].arrays.size(); ++lane)
      survey.arrays[static_cast<size_t>(bundles[at][lane].array - tensor.arrays.data())] =
          parts[at].arrays[lane];
    BundleSurvey::add_joint(parts[at], survey);
  }
  for (size_t at = 0; at < surveys.size(); ++at) {
    TensorSurvey& survey = surveys[at];
    if (!survey.pair || survey.pair->cover() != kPerTensor) continue;
    const float m = survey.of(index.tensors[at], *survey.pair->first).largest;
    const float v = survey.of(index.tensors[at], *survey.pair->second).largest;
    survey.worst = worst_ratio(*survey.pair, {&m, 1}, {&v, 1}, 0, 1);
  }
  return surveys;
}

DType grid_of(const SavedTensor& tensor, const TensorSurvey& survey) {
  DType grid = DType::fp32;
  if (!survey.pair) return grid;
  for (const SavedArray* array : {survey.pair->first, survey.pair->second}) {
    if (!array->format.scaled) grid = coarser(grid, grid_of(*array, survey.of(tensor, *array)));
  }
  return grid;
}

}  // namespace optbench::verify
