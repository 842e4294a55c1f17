#include "lib/verify/checkpoint/health.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "lib/core/text.h"
#include "lib/verify/check_table.h"
#include "lib/verify/checkpoint/completeness.h"
#include "lib/verify/checkpoint/precision_notes.h"

namespace optbench::verify {
namespace {

using subject::CheckpointIndex;
using subject::SavedArray;
using subject::SavedGroup;
using subject::SavedTensor;

class ValueChecks {
 public:
  ValueChecks(const CheckpointIndex& index, JobFaults& faults, Findings& findings)
      : index_(index),
        step_(largest_count(index).value_or(0)),
        faults_(faults),
        findings_(findings),
        knows_trained_weights_(std::ranges::any_of(index.tensors, [](const SavedTensor& one) {
          return one.group && one.weight() != nullptr;
        })) {}

  void check(const SavedTensor& tensor, const TensorSurvey& survey) {
    bool is_sound = true;
    for (const SavedArray& array : tensor.arrays)
      is_sound = check_array(tensor, array, survey.of(tensor, array)) && is_sound;
    if (!is_sound || !tensor.group) return;
    if (survey.pair) check_ratio(tensor, index_.groups.at(*tensor.group), *survey.pair, survey);
    if (survey.cast) check_cast(tensor, survey, *survey.cast);
  }

  void finish() {
    findings_.checks.push_back(judge("finite", 0, 0, values_));
    if (moments_ > 0) findings_.checks.push_back(judge("moments", worst_, 1, moments_));
    if (ratios_ > 0) {
      findings_.checked.emplace_back(has_maxima_
                                         ? "|m|/sqrt(v) of the largest values under each scale"
                                         : "|m|/sqrt(v) of every element");
    } else {
      findings_.add({"|m|/sqrt(v)", "its rule has no such pair of averages"});
    }
    if (casts_ > 0) {
      findings_.checks.push_back(judge("model", 0, 0, casts_));
    } else {
      findings_.add({"weights against masters", "it does not hold both"});
    }
  }

 private:
  Failure place(const SavedTensor& tensor, const SavedArray& array, int64_t index, double expected,
                double actual) const {
    return {step_, 0, tensor.name, index, array.key, expected, actual};
  }

  // A model's buffers may hold infinities on purpose: an attention mask has them among zeros, or
  // negative ones among its biases, and an observer of ranges starts as a single one.
  bool may_be_buffer(const SavedTensor& tensor, const ArraySurvey& survey, float first) const {
    const bool is_mask =
        survey.zeros + survey.infinities == survey.count && (survey.zeros > 0 || survey.count == 1);
    const bool has_biases = knows_trained_weights_ && first < 0 &&
                            4 * survey.infinities > survey.count &&
                            survey.infinities < survey.count;
    return !tensor.group && survey.nans == 0 && (is_mask || has_biases);
  }

  bool is_never_negative(const SavedTensor& tensor, const SavedArray& array) const {
    if (!tensor.group) return false;
    const RuleSpec& rule = rule_of(index_.groups.at(*tensor.group).values);
    return std::ranges::any_of(rule.slots, [&](const SlotSpec& moment) {
      return moment.slot == array.slot && (moment.order == 2 || moment.slot == Slot::exp_inf);
    });
  }

  bool check_array(const SavedTensor& tensor, const SavedArray& array, const ArraySurvey& survey) {
    values_ += survey.count;
    if (is_moment(array)) moments_ += survey.count;
    if (const std::optional<Element>& first = survey.first_non_finite;
        first && !may_be_buffer(tensor, survey, first->value)) {
      findings_.non_finite_weights += is_moment(array) ? 0 : survey.nans + survey.infinities;
      faults_.add({"finite", std::nullopt,
                   is_moment(array) ? "a moment is not finite" : "a weight is not finite",
                   fmt::format("{} of {}[{}] is {}, as {} of its {} NaN or infinite", array.key,
                               tensor.name, first->index, first->value,
                               with_commas(survey.nans + survey.infinities),
                               counted(survey.count, "value") + " are"),
                   place(tensor, array, first->index, 0, first->value)});
      return false;
    }
    const std::optional<Element>& first = survey.first_negative;
    if (!first || !is_never_negative(tensor, array)) return true;
    faults_.add(
        {"moments", std::nullopt, "a second moment is negative",
         fmt::format("{} of {}[{}] is {:.6g}{}", array.key, tensor.name, first->index, first->value,
                     4 * survey.negatives > survey.count
                         ? ", and so many are negative that it may be a first moment"
                         : ""),
         place(tensor, array, first->index, 0, first->value)});
    return false;
  }

  void check_ratio(const SavedTensor& tensor, const SavedGroup& group, const MomentPair& pair,
                   const TensorSurvey& survey) {
    const DType grid = grid_of(tensor, survey);
    const int64_t count = tensor.count > 0 ? tensor.count.value_or(0) : kEndlessRun;
    const double limit = pair.ratio_limit(count, grid);
    const WorstRatio& worst = survey.worst;
    ++ratios_;
    has_maxima_ = has_maxima_ || pair.cover() != 1;
    if (worst.ratio <= limit) {
      worst_ = std::max(worst_, worst.ratio / limit);
      return;
    }
    const std::string values = fmt::format(
        "{}{}[{}] has {} {:.6g} and {} {:.6g}", pair.cover() == 1 ? "" : "the block at ",
        tensor.name, worst.index, pair.first->key, worst.first, pair.second->key, worst.second);
    if (!group.foreign_keys.empty() && worst.second != 0) {
      findings_.no_verdict =
          fmt::format("{}, which {} cannot give; but its group's {} may mean another rule", values,
                      rule_of(group.values).title, fmt::join(group.foreign_keys, ", "));
      return;
    }
    JobFault fault{"moments", std::nullopt, "a second moment is zero under a live first moment",
                   values, place(tensor, *pair.second, worst.index, 0, worst.ratio)};
    fault.place.bound = limit;
    if (worst.second != 0) {
      fault.reason = "|m|/sqrt(v) is past what the betas allow";
      fault.cause +=
          fmt::format(", a ratio of {:.4g} where {:.4g} is the most", worst.ratio, limit);
    }
    explain_ratio(pair, survey.of(tensor, *pair.second), worst, grid, fault);
    faults_.add(std::move(fault));
  }

  static void explain_ratio(const MomentPair& pair, const ArraySurvey& second,
                            const WorstRatio& worst, DType grid, JobFault& fault) {
    const double least_fp16 = std::ldexp(1.0, traits(DType::fp16).min_exponent);
    if (second.is_zero()) {
      fault.cause += ": the whole second moment was reset, or has underflowed";
    } else if (grid_of(*pair.second, second) == DType::fp16 && worst.second < least_fp16) {
      fault.cause += ": it has underflowed in fp16, and the next update will be far too large";
    } else if (worst.second == 0) {
      fault.cause += ": it has underflowed or was reset, or the two are not of one tensor";
    } else {
      fault.kind = Allowable::new_settings;
      fault.cause += worst.ratio <= pair.ratio_limit(kEndlessRun, grid)
                         ? ": that takes more updates than its count, which may have been reset"
                         : ": the two are not of one tensor and step, or the betas were changed";
    }
  }

  void check_cast(const SavedTensor& tensor, const TensorSurvey& survey, const WorstCast& worst) {
    const SavedArray& param = *tensor.find(Slot::param);
    const SavedArray& master = *tensor.find(Slot::master);
    casts_ += param.length();
    // A scaled master's small values lose their last bits, and a parameter's do below its range.
    const FormatSpec& spec = traits(master.format.dtype);
    const double floor = master.format.scaled
                             ? survey.of(tensor, master).largest / spec.scaled_max *
                                       std::ldexp(2.0, spec.min_exponent - spec.mantissa_bits) +
                                   std::ldexp(2.0, traits(param.format.dtype).min_exponent -
                                                       traits(param.format.dtype).mantissa_bits)
                             : 0;
    if (worst.excess <= floor) return;
    faults_.add({"model", std::nullopt, "a weight is not its master's cast",
                 fmt::format("{}[{}] is {:.9g} and its master {:.9g}; {} of {} differ, so the two "
                             "are not of one tensor and step",
                             tensor.name, worst.index, worst.param, worst.master,
                             with_commas(worst.differing), counted(param.length(), "weight")),
                 place(tensor, param, worst.index, worst.master, worst.param)});
  }

  const CheckpointIndex& index_;
  int64_t step_;
  JobFaults& faults_;
  Findings& findings_;
  bool knows_trained_weights_;
  bool has_maxima_ = false;
  int64_t values_ = 0;
  int64_t moments_ = 0;
  int64_t ratios_ = 0;
  int64_t casts_ = 0;
  double worst_ = 0;  // of the ratios over their limits
};

// What the checkpoint holds that no check can speak of.
void note_unjudged(const CheckpointIndex& index, Findings& findings) {
  for (const SavedTensor& tensor : index.tensors) {
    if (tensor.group && has_moments(tensor) &&
        index.groups.at(*tensor.group).values.algorithm == Algorithm::unknown)
      findings.no_verdict =
          "its state fits no rule that optbench knows, so it was only checked to be whole and "
          "finite";
  }
  for (const auto& [what, why] : index.unread) {
    findings.add(not_checked(what, why));
    findings.no_verdict = fmt::format("{} could not be read: {}", what, why);
  }
  findings.notes.insert(findings.notes.begin(), index.notes.begin(), index.notes.end());
  findings.add({"the updates that led here", "optbench watch judges those"});
}

}  // namespace

CheckpointHealth check_health(subject::Checkpoint& checkpoint, const Allowances& allowances,
                              ThreadPool& pool, Findings& findings) {
  const CheckpointIndex& index = checkpoint.index();
  const std::vector<TensorSurvey> surveys = survey_tensors(checkpoint, pool);
  JobFaults faults(allowances);
  ValueChecks values(index, faults, findings);
  for (size_t at = 0; at < surveys.size(); ++at) values.check(index.tensors[at], surveys[at]);
  values.finish();
  check_completeness(index, surveys, faults, findings);
  note_unjudged(index, findings);
  faults.add_to(findings);
  std::ranges::stable_sort(findings.checks, {},
                           [](const CheckResult& check) { return position_of(check.name); });

  CheckpointHealth health{
      index.place, index.kind,           {},
      index.ranks, largest_count(index), describe_precision(index, surveys, findings)};
  for (const SavedGroup& group : index.groups)
    add_once(name_of(group.values.algorithm), health.rules);
  Coverage& coverage = findings.coverage.emplace();
  coverage.tensors = std::ssize(health.tensors);
  for (const TensorHealth& tensor : health.tensors)
    coverage.elements += element_count(tensor.shape);
  coverage.saved = coverage.elements;
  return health;
}

}  // namespace optbench::verify
