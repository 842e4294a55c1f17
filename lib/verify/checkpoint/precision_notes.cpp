#include "lib/verify/checkpoint/precision_notes.h"

#include <fmt/format.h>

#include <cmath>
#include <map>

#include "lib/verify/checkpoint/completeness.h"

namespace optbench::verify {
namespace {

using subject::SavedArray;
using subject::SavedTensor;

// An fp32 value lies on fp16's grid with a chance of 2^-13, so this many never do by chance.
constexpr int64_t kValuesThatShowGrid = 8;

// Elements that share a trouble, over all tensors.
struct Affected {
  std::vector<std::string> tensors;
  int64_t elements = 0;
  int64_t of = 0;

  double add(const std::string& name, int64_t count, int64_t length) {
    if (count > 0) tensors.push_back(name);
    elements += count;
    of += length;
    return length == 0 ? 0 : static_cast<double>(count) / static_cast<double>(length);
  }
  std::string text() const {
    return fmt::format("{:.3g}% of the second moments ({})",
                       100 * static_cast<double>(elements) / static_cast<double>(of),
                       tensors_in_words(tensors));
  }
};

class PrecisionNotes {
 public:
  TensorHealth describe(const SavedTensor& tensor, const subject::SavedGroup& group,
                        const TensorSurvey& survey) {
    TensorHealth health;
    health.name = tensor.name;
    health.has_exact_name = tensor.has_exact_name;
    health.shape = tensor.shape;
    health.group = tensor.group.value_or(0);
    health.count = tensor.count;
    for (const SavedArray& array : tensor.arrays)
      health.formats.emplace_back(array.key, format_of(tensor, array, survey.of(tensor, array)));
    if (const SavedArray* weight = tensor.weight())
      health.weight_rms = survey.of(tensor, *weight).rms();
    if (survey.pair) describe_pair(tensor, *survey.pair, survey, health);
    health.direction_rms = direction_of(tensor, rule_of(group.values), survey);
    const double lr = group.values.lr > 0 ? group.values.lr : group.peak_lr.value_or(0);
    if (health.direction_rms) health.update_rms = lr * *health.direction_rms;
    return health;
  }

  void warn(Findings& findings) const {
    for (const auto& [kind, names] : narrowed_)
      findings.warnings.push_back(fmt::format(
          "the fp32 {} of {} has been through {}: it was kept, saved or loaded in that dtype",
          kind.first, tensors_in_words(names), traits(kind.second).name));
    if (stalled_.elements > 0)
      findings.warnings.push_back(fmt::format(
          "{} cannot decay: in their dtype, beta2 times v rounds back to v, unless the rounding is "
          "stochastic; optbench advise shows what that costs",
          stalled_.text()));
    if (underflowed_.elements > 0)
      findings.warnings.push_back(
          fmt::format("{} have underflowed to zero under a first moment that has not; optbench "
                      "advise shows what that costs",
                      underflowed_.text()));
  }

 private:
  std::string format_of(const SavedTensor& tensor, const SavedArray& array,
                        const ArraySurvey& survey) {
    const DType grid = grid_of(array, survey);
    // Before its second update, a weight may still be as it was loaded.
    const bool is_telling = survey.count - survey.zeros >= kValuesThatShowGrid &&
                            (is_moment(array) || (&array == tensor.weight() && tensor.count > 1));
    if (grid == array.format.dtype || !is_telling) return std::string(array.format.name());
    narrowed_[{array.key, grid}].push_back(tensor.name);
    return fmt::format("fp32 (through {})", traits(grid).name);
  }

  void describe_pair(const SavedTensor& tensor, const MomentPair& pair, const TensorSurvey& survey,
                     TensorHealth& health) {
    health.ratio = survey.worst.ratio;
    health.ratio_limit = pair.ratio_limit(tensor.count > 0 ? tensor.count.value_or(0) : kEndlessRun,
                                          grid_of(tensor, survey));
    const SavedArray& second = *pair.second;
    const ArraySurvey& values = survey.of(tensor, second);
    // A scale decays with its largest value, and the values under it do likewise.
    const bool can_stall =
        !second.format.scaled && values.count >= kValuesThatShowGrid &&
        (second.format.dtype == DType::fp16 || grid_of(second, values) == DType::bf16);
    health.stalled = stalled_.add(tensor.name, can_stall ? survey.stalled : 0, values.count);
    // In fp32 and bf16 only the square of a gradient under 1e-19 underflows, which eps outweighs.
    const bool is_short_of_range = second.format.scaled || second.format.dtype == DType::fp16;
    health.underflowed =
        underflowed_.add(tensor.name, is_short_of_range ? survey.underflowed : 0, values.count);
  }

  // Empty where the state does not give it, as under Muon or a trust ratio.
  static std::optional<double> direction_of(const SavedTensor& tensor, const RuleSpec& rule,
                                            const TensorSurvey& survey) {
    const auto averages = std::ranges::count_if(rule.slots, [](const SlotSpec& moment) {
      return moment.order == 1 && !moment.beta.empty();
    });
    if (rule.reach != Reach::element || averages != 1) return std::nullopt;
    if (survey.pair && survey.pair->first->length() > 0)
      return std::sqrt(survey.direction_squares /
                       static_cast<double>(survey.pair->first->length()));
    const SavedArray* momentum = tensor.find(rule.slots.front().slot);
    if (rule.slots.size() > 1 || momentum == nullptr) return std::nullopt;
    return rule.steps_by_lr ? 1 : survey.of(tensor, *momentum).rms();
  }

  std::map<std::pair<std::string, DType>, std::vector<std::string>> narrowed_;
  Affected stalled_;
  Affected underflowed_;
};

}  // namespace

std::vector<TensorHealth> describe_precision(const subject::CheckpointIndex& index,
                                             std::span<const TensorSurvey> surveys,
                                             Findings& findings) {
  PrecisionNotes notes;
  std::vector<TensorHealth> tensors;
  for (size_t at = 0; at < surveys.size(); ++at) {
    const SavedTensor& tensor = index.tensors[at];
    if (tensor.group && has_moments(tensor))
      tensors.push_back(notes.describe(tensor, index.groups.at(*tensor.group), surveys[at]));
  }
  notes.warn(findings);
  return tensors;
}

}  // namespace optbench::verify
