#include "lib/verify/checkpoint/checkpoint_diff.h"

#include <fmt/format.h>

#include <cmath>
#include <set>

#include "lib/core/text.h"
#include "lib/verify/checkpoint/completeness.h"
#include "lib/verify/checkpoint/later_moments.h"
#include "lib/verify/checkpoint/later_weights.h"
#include "lib/verify/checkpoint/same_step.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {
namespace {

using subject::Checkpoint;
using subject::CheckpointIndex;
using subject::OtherCount;

// The counts that both checkpoints keep beside their optimizers'.
std::vector<std::pair<OtherCount, int64_t>> shared_counts(const CheckpointIndex& first,
                                                          const CheckpointIndex& second) {
  std::vector<std::pair<OtherCount, int64_t>> counts;
  for (const OtherCount& one : first.counts) {
    for (const OtherCount& other : second.counts) {
      if (one.source == other.source && one.optimizer == other.optimizer)
        counts.emplace_back(one, other.value);
    }
  }
  return counts;
}

// By the trainer's count, where both have one that counts steps.
std::optional<int64_t> trainer_steps_apart(const CheckpointIndex& first,
                                           const CheckpointIndex& second) {
  for (const auto& [count, later] : shared_counts(first, second)) {
    if (count.relation == OtherCount::Relation::equal ||
        count.relation == OtherCount::Relation::with_skips || !largest_count(first))
      return later - count.value;
  }
  return std::nullopt;
}

class CheckpointPair {
 public:
  CheckpointPair(Checkpoint& first, Checkpoint& second, ThreadPool& pool)
      : first_(first), second_(second), pool_(pool), prints_(pool) {}

  CheckpointDifference diff() {
    const std::optional<int64_t> before = largest_count(first_.index());
    const std::optional<int64_t> after = largest_count(second_.index());
    const int64_t steps = trainer_steps_apart(first_.index(), second_.index())
                              .value_or(before && after ? *after - *before : 0);
    if (steps > 0) pair_and_compare(false);
    if (steps > 0 && has_trained()) {
      judge_as_later(steps);
    } else {
      pair_and_compare(true);
      judge_as_same();
      if (!before && !after && shared_counts(first_.index(), second_.index()).empty())
        doubt_one_step();
    }
    note_lost_counts();
    found_.not_compared.emplace_back(
        "integer buffers, random and data-loader state, any bits beyond fp32's");
    if (steps < 0)
      found_.notes.emplace_back(
          "the second has the lower count; if it is the earlier, give it first");
    note_gaps(first_.index(), "first");
    note_gaps(second_.index(), "second");
    if (pairing_.states.empty() && found_.doubts.empty())
      found_.doubts.emplace_back("they have no optimizer's state in common");
    return found_;
  }

 private:
  void pair_and_compare(bool are_of_one_step) {
    found_ = {};
    pairing_ = pair_tensors(first_, second_, are_of_one_step, prints_, found_);
    std::vector<subject::Bundle> bundles;
    bundles.reserve(pairing_.arrays.size());
    for (const ArrayPair& pair : pairing_.arrays)
      bundles.push_back({{&first_, pair.first}, {&second_, pair.second}});
    comparisons_ = subject::measure_bundles(bundles, pool_, [](const subject::Stretch& part) {
      return compare_values(part.lanes[0], part.lanes[1], part.first);
    });
    for (const ArrayComparison& one : comparisons_) found_.compared += one.second.count;
    found_.tensors = std::ssize(pairing_.states);
  }

  // Whether both the weights and the moments have moved. If only the count has, it was changed.
  bool has_trained() const {
    std::map<bool, bool> has_moved;  // by whether the arrays are moments
    for (size_t at = 0; at < comparisons_.size(); ++at)
      has_moved[is_moment(*pairing_.arrays[at].first)] |= !is_kept_or_rounded(comparisons_[at]);
    return std::ranges::all_of(has_moved, [](const auto& entry) { return entry.second; });
  }

  void judge_as_same() {
    name_differences(first_, second_, pairing_, comparisons_, prints_, found_);
    for (const TensorPair& pair : pairing_.states) {
      const std::optional<int64_t>& before = pair.first->count;
      const std::optional<int64_t>& after = pair.second->count;
      if (before && after && *before != *after)
        add_count(pair, fmt::format("is {} in the first, and {} in the second", *before, *after));
      if (before && !after) add_count(pair, "is only in the first");
      compare_settings(pair, false);
    }
    for (const auto& [count, other] : shared_counts(first_.index(), second_.index())) {
      if (count.value != other)
        found_.add({"count", "", "",
                    fmt::format("{} is {} in the first, and {} in the second", count.source,
                                count.value, other)});
    }
  }

  // With no count on either side, state that has all changed may as well be that of another step.
  void doubt_one_step() {
    const auto is_as_after_steps = [](const StateDifference& one) {
      return one.kind == "changed" || one.kind == "settings";
    };
    const auto moment_has_moved = [&](const ArrayPair& pair) {
      return !is_moment(*pair.first) ||
             comparisons_[static_cast<size_t>(&pair - pairing_.arrays.data())].differing > 0;
    };
    if (pairing_.states.empty() || !has_trained() ||
        !std::ranges::all_of(found_.differences, is_as_after_steps) ||
        !std::ranges::all_of(pairing_.arrays, moment_has_moved))
      return;
    found_.differences.clear();
    found_.doubts.emplace_back(
        "every moment has changed, and neither has a count to say whether they are of one step; if "
        "they are, the state was not kept");
  }

  // Another kind of checkpoint keeps other counts.
  void note_lost_counts() {
    const std::vector<OtherCount>& kept = second_.index().counts;
    for (const OtherCount& count : first_.index().counts) {
      if (std::ranges::count(kept, count.source, &OtherCount::source) > 0) continue;
      if (first_.index().kind == second_.index().kind) {
        found_.add({"missing", "", "", count.source + " is only in the first"});
      } else {
        add_once(count.source + " (the second has none)", found_.not_compared);
      }
    }
  }

  // `updates` are the most that any tensor took. A count that went with the optimizer's must go on
  // doing so, and none may fall.
  void judge_other_counts(int64_t updates) {
    const std::optional<int64_t> before = largest_count(first_.index());
    for (const auto& [count, other] : shared_counts(first_.index(), second_.index())) {
      const int64_t rise = other - count.value;
      const bool is_equal = count.relation == OtherCount::Relation::equal && before;
      const bool went_along = before > 1 && count.value == before;
      if (rise < (went_along ? updates : 0) || (is_equal && rise != updates))
        found_.add({"count", "", "",
                    fmt::format("{} went from {} to {}, while the optimizer took {}", count.source,
                                count.value, other, counted(updates, "step"))});
    }
  }

  void judge_as_later(int64_t steps) {
    found_.steps_apart = steps;
    int64_t most = 0;
    std::vector<std::string> idle;
    for (const TensorPair& pair : pairing_.states) {
      compare_settings(pair, true);
      if (!pair.first->count || !pair.second->count) continue;
      const int64_t updates = *pair.second->count - *pair.first->count;
      most = std::max(most, updates);
      if (updates == 0) idle.push_back(pair.name());
      if (updates < 0 || updates > steps)
        add_count(pair, fmt::format("went from {} to {} in {}", *pair.first->count,
                                    *pair.second->count, counted(steps, "step")));
    }
    if (!idle.empty() && most > 0)
      found_.doubts.push_back(
          fmt::format("none of the {} reached {}: it was frozen, or had no gradient",
                      counted(most, "step"), tensors_in_words(idle)));
    judge_other_counts(most);
    for (size_t at = 0; at < comparisons_.size(); ++at) judge_later_array(at);
    check_later_moments(first_, second_, pairing_, steps, pool_, found_);
    check_later_weights(first_.index(), second_.index(), pairing_, comparisons_, found_);
  }

  void judge_later_array(size_t at) {
    const ArrayPair& pair = pairing_.arrays[at];
    const ArrayComparison& seen = comparisons_[at];
    const ArraySurvey& after = seen.second;
    if (pair.first->length() != pair.second->length()) {
      found_.add(
          pair.difference("changed", fmt::format("was {}, and is {}", to_text(pair.first->shape),
                                                 to_text(pair.second->shape))));
    } else if (!after.is_finite() && seen.differing > 0) {
      found_.add(pair.difference("changed", "is not finite in the later"));
    } else if (is_moment(*pair.first) && after.is_zero() && seen.differing > 0) {
      found_.add(pair.difference("reset", "is all zero in the later"));
    }
  }

  void add_count(const TensorPair& pair, const std::string& rest) {
    found_.add(
        {"count", pair.name(), "step", fmt::format("the count of {} {}", pair.name(), rest)});
  }

  // Over steps, only the rule and the decay rates of its second moments must stay.
  void compare_settings(const TensorPair& pair, bool is_later) {
    if (!pair.first->group || !pair.second->group ||
        !compared_groups_.emplace(*pair.first->group, *pair.second->group).second)
      return;
    const Hyperparameters& a = first_.index().groups.at(*pair.first->group).values;
    const Hyperparameters& b = second_.index().groups.at(*pair.second->group).values;
    const auto differ = [&](std::string_view what, const std::string& x, const std::string& y) {
      found_.add({"settings", pair.name(), "",
                  fmt::format("{} is {} in the first, and {} in the second, for the group of {}",
                              what, x, y, pair.name())});
    };
    if (a.algorithm != b.algorithm)
      return differ("the rule", name_of(a.algorithm), name_of(b.algorithm));
    // A format may keep its settings in fp32.
    const auto compare = [&](std::string_view what, double x, double y) {
      if (!(std::fabs(x - y) <= 0x1p-23 * std::fabs(x)))
        differ(what, number_text(x), number_text(y));
    };
    const RuleSpec& rule = rule_of(a);
    const SlotSpec* second = rule.average(2);
    for (const FieldSpec& field : rule.fields) {
      if (!is_later || (second != nullptr && second->beta == field.name))
        compare(field.name, field.of(a), field.of(b));
    }
    if (is_later) return;
    compare("lr", a.lr, b.lr);
    compare("weight_decay", a.weight_decay, b.weight_decay);
    compare("maximize", a.maximize ? 1 : 0, b.maximize ? 1 : 0);
  }

  void note_gaps(const CheckpointIndex& index, const char* which) {
    for (const std::string& text : index.missing)
      found_.add({"missing", "", "", fmt::format("in the {}, {}", which, text)});
    for (const auto& [what, why] : index.unread)
      found_.doubts.push_back(fmt::format("in the {}, {} could not be read: {}", which, what, why));
    for (const std::string& text : index.notes) add_once(text, found_.notes);
  }

  Checkpoint& first_;
  Checkpoint& second_;
  ThreadPool& pool_;
  ArrayPrints prints_;
  Pairing pairing_;
  std::vector<ArrayComparison> comparisons_;  // of each of the pairing's arrays
  std::set<std::pair<size_t, size_t>> compared_groups_;
  CheckpointDifference found_;
};

}  // namespace

CheckpointDifference::Verdict CheckpointDifference::verdict() const {
  if (!differences.empty()) return Verdict::different;
  if (!doubts.empty()) return Verdict::undecided;
  return steps_apart > 0 ? Verdict::continues : Verdict::same;
}

std::string_view name_of(CheckpointDifference::Verdict verdict) {
  constexpr std::array kNames{"same", "continues", "different", "no verdict"};
  return kNames.at(static_cast<size_t>(verdict));
}

// A count that goes back is just what a conversion that loses it leaves. So the second is taken for
// the earlier only if its trainer says so, and the two then pass as steps of one run.
CheckpointDifference diff_checkpoints(Checkpoint& first, Checkpoint& second, ThreadPool& pool) {
  if (trainer_steps_apart(first.index(), second.index()).value_or(0) < 0 &&
      largest_count(second.index()) > 1) {
    CheckpointDifference reversed = CheckpointPair(second, first, pool).diff();
    reversed.is_reversed = true;
    if (reversed.verdict() == CheckpointDifference::Verdict::continues) return reversed;
  }
  return CheckpointPair(first, second, pool).diff();
}

}  // namespace optbench::verify
