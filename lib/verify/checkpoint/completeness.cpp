#include "lib/verify/checkpoint/completeness.h"

#include <fmt/format.h>

#include <cmath>
#include <set>

#include "lib/core/text.h"
#include "lib/step/trace/trace_file.h"
#include "lib/verify/skip_limit.h"

namespace optbench::verify {
namespace {

using subject::CheckpointIndex;
using subject::OtherCount;
using subject::SavedArray;
using subject::SavedTensor;

// A gradient reaches a layer only once those after it have left zero. A warm-up from an lr of 0, a
// zeroed head and a zeroed gate (as in DiT) keep it zero for three updates.
constexpr int64_t kUpdatesThatReachEveryLayer = 5;

// One optimizer's tensors.
class OptimizerState {
 public:
  OptimizerState(const CheckpointIndex& index, std::span<const TensorSurvey> surveys,
                 size_t optimizer, JobFaults& faults, Findings& findings)
      : index_(index),
        surveys_(surveys),
        count_(largest_count(index, optimizer)),
        faults_(faults),
        findings_(findings) {
    for (size_t at = 0; at < index.tensors.size(); ++at) {
      const std::optional<size_t> group = index.tensors[at].group;
      if (group && index.groups.at(*group).optimizer == optimizer) members_.push_back(at);
    }
    for (const OtherCount& other : index.counts) {
      if (other.optimizer.value_or(optimizer) != optimizer ||
          other.relation == OtherCount::Relation::unrelated)
        continue;
      others_.push_back(&other);
      if (other.relation == OtherCount::Relation::equal ||
          are_too_many_skips(other.value, other.value))
        steps_ = std::max(steps_, other.value);
    }
    steps_ = std::max(steps_, count_.value_or(0));
  }

  // Returns how many counts it compared.
  int64_t check() {
    if (members_.empty()) return 0;
    if (std::ranges::none_of(members_, [&](size_t at) { return is_live(at); })) {
      check_empty();
      return 0;
    }
    for (const size_t at : members_) check_tensor(at);
    return check_counts();
  }

 private:
  const Hyperparameters& values_of(const SavedTensor& tensor) const {
    return index_.groups.at(tensor.group.value_or(0)).values;
  }

  bool is_live(size_t at) const {
    const SavedTensor& tensor = index_.tensors[at];
    return std::ranges::any_of(tensor.arrays, [&](const SavedArray& array) {
      return is_moment(array) && !surveys_[at].of(tensor, array).is_zero();
    });
  }

  // The moments that the tensor's rule keeps for it. Kahan's compensation depends on its dtype.
  std::vector<const SlotSpec*> expected_of(const SavedTensor& tensor) const {
    const RuleSpec& rule = rule_of(values_of(tensor));
    std::vector<const SlotSpec*> moments;
    for (const SlotSpec& moment : rule.slots) {
      if (values_of(tensor).algorithm != Algorithm::unknown &&
          rule.keeps(moment, values_of(tensor)) && moment.slot != Slot::compensated_weight &&
          (moment.in_vectors || tensor.shape.size() >= 2))
        moments.push_back(&moment);
    }
    return moments;
  }

  bool keeps_state(const SavedTensor& tensor) const {
    return values_of(tensor).algorithm == Algorithm::unknown || !expected_of(tensor).empty();
  }

  void blame(const char* check, std::optional<Allowable> kind, std::string reason,
             std::string cause, const std::string& tensor = "", std::string_view state = "state") {
    faults_.add({check,
                 kind,
                 std::move(reason),
                 std::move(cause),
                 {steps_, 0, tensor, kWholeTensor, std::string(state)}});
  }

  // torch.distributed.checkpoint takes one step with zero gradients to give an optimizer its state.
  void check_empty() {
    const bool should_have = std::ranges::any_of(members_, [&](size_t at) {
      return !expected_of(index_.tensors[at]).empty() || has_moments(index_.tensors[at]);
    });
    const bool is_known_to_keep_none =
        std::ranges::none_of(members_, [&](size_t at) { return keeps_state(index_.tensors[at]); });
    if (steps_ > 1 && should_have)
      return blame("state", Allowable::fresh_state, "the optimizer's state was lost",
                   fmt::format("after {}, no tensor has a moment that is not zero",
                               counted(steps_, "step")));
    findings_.no_verdict =
        fmt::format("the optimizer of {} {}", index_.tensors[members_.front()].name,
                    is_known_to_keep_none ? "keeps no moments, so there are none to judge"
                                          : "has no moments yet, as before the first step");
  }

  void check_tensor(size_t at) {
    const SavedTensor& tensor = index_.tensors[at];
    const std::string& name = tensor.name;
    if (!has_moments(tensor)) {
      if (keeps_state(tensor))
        blame("state", Allowable::untrained, "a tensor of the optimizer has no state",
              name + " is frozen, has never had a gradient, or lost its state", name);
      return;
    }
    for (const SlotSpec* moment : expected_of(tensor)) {
      const std::string_view key = name_of(moment->slot);
      const SavedArray* array = tensor.find(moment->slot);
      if (array == nullptr) {
        blame("state", std::nullopt, "a moment is missing", fmt::format("{} has no {}", name, key),
              name, key);
      } else if (moment->span == SlotSpec::Span::weight) {
        check_shape(tensor, *array);
        if (array->length() > 0 && surveys_[at].of(tensor, *array).is_zero())
          check_zero(tensor, *moment);
      }
    }
    if (const SavedArray* master = tensor.find(Slot::master)) check_shape(tensor, *master);
  }

  void check_shape(const SavedTensor& tensor, const SavedArray& array) {
    const SavedArray* other = tensor.find(Slot::param);
    if (other == nullptr) other = &tensor.arrays.front();
    const auto fits = [&](const Shape& shape) {
      return element_count(shape) == array.length() &&
             (shape.size() != array.shape.size() || shape == array.shape);
    };
    if (fits(other->shape) && fits(tensor.shape)) return;
    blame(
        "state", std::nullopt, "a tensor's state has another shape",
        fmt::format("{} is {}, and its {} is {}: that state is another tensor's, or was cut short",
                    tensor.name, to_text(fits(other->shape) ? tensor.shape : other->shape),
                    array.key, to_text(array.shape)),
        tensor.name, array.key);
  }

  // A second moment that is zero under a live first one breaks the limit on their ratio instead.
  void check_zero(const SavedTensor& tensor, const SlotSpec& moment) {
    const Hyperparameters& values = values_of(tensor);
    const SlotSpec* first = rule_of(values).average(1);
    if (&moment != (first != nullptr && tensor.find(first->slot) != nullptr
                        ? first
                        : expected_of(tensor).front()))
      return;
    const int64_t count = tensor.count.value_or(steps_);
    const std::string_view key = name_of(moment.slot);
    const SlotSpec* second = rule_of(values).average(2);
    const SavedArray* squares = second == nullptr ? nullptr : tensor.find(second->slot);
    const auto at = static_cast<size_t>(&tensor - index_.tensors.data());
    const bool has_had_gradient =
        squares != nullptr && !surveys_[at].of(tensor, *squares).is_zero();
    if (has_had_gradient || std::max(count, steps_) >= kUpdatesThatReachEveryLayer || steps_ == 0) {
      blame("state", Allowable::untrained, "a tensor's moment is all zero",
            fmt::format("the {} of {} was reset, or it gets no gradient", key, tensor.name),
            tensor.name, key);
    } else {
      findings_.no_verdict = fmt::format(
          "the {} of {} is all zero, and before step {} a gradient may not have reached it yet",
          key, tensor.name, kUpdatesThatReachEveryLayer);
    }
  }

  // A scheduler that is advanced each epoch counts a whole fraction of the steps, and one that is
  // saved before it is advanced is one behind. A multiple is no excuse: a resume that loses the
  // optimizer leaves one at the next save.
  void compare_pace(const OtherCount& other, int64_t count) {
    if (other.value == count || other.value == count - 1) return;
    const std::string both =
        fmt::format("the optimizer has taken {}, and {} is {}", counted(count, "step"),
                    other.source, with_commas(other.value));
    if (other.value > 0 && count % other.value == 0) {
      findings_.warnings.push_back(both + ", which is right only if it does not count steps");
    } else if (other.value % std::max<int64_t>(count, 1) != 0 && other.value > count &&
               are_too_many_skips(other.value - count, other.value)) {
      blame("counts", Allowable::own_pace, "the counts of steps disagree",
            both + ": the optimizer began anew, or its state is of an earlier step", "", "step");
    } else if (!faults_.excuses(Allowable::own_pace, "")) {
      are_counts_open_ = true;
      findings_.no_verdict = both +
                             ": one has lost its place, unless steps were skipped or it counts "
                             "epochs, passes or ranks" +
                             how_to_allow(Allowable::own_pace, {});
    }
  }

  void compare_count(const OtherCount& other, int64_t count) {
    using Relation = OtherCount::Relation;
    if (other.relation == Relation::any_pace) return compare_pace(other, count);
    const int64_t behind = other.value - count;
    const bool fits = behind == 0 || (behind > 0 && other.relation == Relation::at_least) ||
                      (behind > 0 && other.relation == Relation::with_skips &&
                       !are_too_many_skips(behind, other.value));
    if (fits && behind > 0 && other.relation == Relation::with_skips)
      findings_.notes.push_back(
          fmt::format("{} is {} ahead of the optimizer, as after skipped steps", other.source,
                      with_commas(behind)));
    if (fits) return;
    const char* why = other.relation == Relation::with_skips
                          ? "the optimizer began anew, or most steps were skipped"
                          : "the optimizer began anew, or its state is of an earlier step";
    blame("counts", Allowable::fresh_state, "the counts of steps disagree",
          fmt::format("the optimizer has taken {}, and {} is {}: {}", counted(count, "step"),
                      other.source, with_commas(other.value),
                      behind > 0 ? why : "that count began anew, or is of an earlier step"),
          "", "step");
  }

  int64_t check_counts() {
    if (!count_) return 0;
    std::vector<std::string> behind;
    for (const size_t at : members_) {
      const SavedTensor& tensor = index_.tensors[at];
      if (!tensor.count || !is_live(at)) continue;
      if (*tensor.count < 1)
        blame("counts", std::nullopt, "a tensor has moments and no update",
              fmt::format("the count of {} is {}: it was reset", tensor.name, *tensor.count),
              tensor.name, "step");
      if (*tensor.count < *count_) behind.push_back(tensor.name);
    }
    if (!behind.empty())
      findings_.warnings.push_back(
          fmt::format("fewer than the optimizer's {} reached {}, as when a tensor has no gradient "
                      "at some steps",
                      counted(*count_, "step"), tensors_in_words(behind)));
    for (const OtherCount* other : others_) compare_count(*other, *count_);
    return are_counts_open_ ? 0 : std::ssize(others_);
  }

  const CheckpointIndex& index_;
  std::span<const TensorSurvey> surveys_;
  std::optional<int64_t> count_;
  int64_t steps_ = 0;  // the most that any count proves to have been taken
  bool are_counts_open_ = false;
  std::vector<size_t> members_;
  std::vector<const OtherCount*> others_;
  JobFaults& faults_;
  Findings& findings_;
};

}  // namespace

std::optional<int64_t> largest_count(const CheckpointIndex& index,
                                     std::optional<size_t> optimizer) {
  std::optional<int64_t> largest;
  for (const SavedTensor& tensor : index.tensors) {
    if (tensor.group && (!optimizer || index.groups.at(*tensor.group).optimizer == optimizer))
      largest = std::max(largest, tensor.count);
  }
  return largest;
}

bool is_moment(const SavedArray& array) {
  return !array.slot || (!is_weight(*array.slot) && array.slot != Slot::compensated_weight);
}

bool has_moments(const SavedTensor& tensor) {
  return std::ranges::any_of(tensor.arrays, &is_moment);
}

void check_completeness(const CheckpointIndex& index, std::span<const TensorSurvey> surveys,
                        JobFaults& faults, Findings& findings) {
  const Failure whole{largest_count(index).value_or(0), 0, "", kWholeTensor, "state"};
  if (!index.missing.empty())
    faults.add(
        {"state", std::nullopt, "a part of the checkpoint is missing",
         index.missing.front() + (index.missing.size() > 1
                                      ? fmt::format("; and {} more", index.missing.size() - 1)
                                      : ""),
         whole});
  std::set<size_t> optimizers;
  for (size_t at = 0; at < index.groups.size(); ++at) {
    optimizers.insert(index.groups[at].optimizer);
    if (const double lr = index.groups[at].values.lr;
        !std::isfinite(lr) || lr < subject::kLrRoundedFromZero)
      faults.add({"settings", std::nullopt, "the optimizer is given what no job can mean",
                  fmt::format("the lr of group {} is {:g}", at, lr), whole});
  }
  int64_t counts = 0;
  for (const size_t optimizer : optimizers)
    counts += OptimizerState(index, surveys, optimizer, faults, findings).check();
  if (optimizers.empty()) {
    findings.no_verdict = "it holds weights, and no optimizer's state";
    return;
  }
  findings.checks.push_back(judge("state", 0, 0, std::ssize(index.tensors)));
  if (counts > 0) {
    findings.checks.push_back(judge("counts", 0, 0, counts));
  } else {
    findings.add({"counts", largest_count(index) ? "it has no other that must match the optimizer's"
                                                 : "its optimizer keeps none"});
  }
}

}  // namespace optbench::verify
