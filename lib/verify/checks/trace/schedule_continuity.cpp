#include "lib/verify/checks/trace/schedule_continuity.h"

#include <algorithm>
#include <cmath>

namespace optbench::verify {
namespace {

// How far a smooth schedule's next change may be from the one that its last two predict. For a
// cosine over T steps that is (pi / T)^2.
constexpr double kPredictionError = 0.01;

// An lr may have been through fp32, as a tensor.
bool is_same_lr(double a, double b) { return std::fabs(a - b) <= 1e-6 * std::fabs(b); }

struct LrChange {
  size_t at = 0;  // the index of the new value
  double size = 0;
};

std::vector<LrChange> changes_in(const std::vector<double>& lrs) {
  std::vector<LrChange> changes;
  for (size_t index = 1; index < lrs.size(); ++index) {
    if (lrs[index] != lrs[index - 1]) changes.push_back({index, lrs[index] - lrs[index - 1]});
  }
  return changes;
}

// The change that came `back` changes before the end, or none.
LrChange from_end(const std::vector<LrChange>& changes, size_t back) {
  return back <= changes.size() ? changes[changes.size() - back] : LrChange{};
}

// Whether `next` follows from the two changes before it, as in a linear, exponential or curved
// schedule; and comes after as many steps, give or take the one by which a save may be early.
bool follows(const LrChange& earlier, const LrChange& last, const LrChange& next, double lr) {
  const auto is_near = [&](double predicted) {
    return std::fabs(next.size - predicted) <= kPredictionError * std::fabs(predicted);
  };
  const size_t wait = next.at - last.at;
  const size_t last_wait = last.at - earlier.at;
  return std::max(wait, last_wait) - std::min(wait, last_wait) <= 1 &&
         (is_near(last.size) || is_near(last.size * lr / (lr - last.size)) ||
          is_near(2 * last.size - earlier.size));
}

}  // namespace

bool starts_where_it_was(const LrAroundRestart& lr) {
  const double first = lr.after.front();
  if (std::any_of(lr.known.begin(), lr.known.end(), [&](double x) { return is_same_lr(first, x); }))
    return true;
  const double jump = first - lr.before.back();
  const std::vector<LrChange> changes = changes_in(lr.before);
  const LrChange last = from_end(changes, 1);
  const LrChange earlier = from_end(changes, 2);
  // Twice the next change, whether that is like the last or grows as the last did.
  const double reach = 2 * std::max(std::fabs(last.size), std::fabs(2 * last.size - earlier.size));
  if (jump * last.size > 0 && std::fabs(jump) <= reach) return true;
  // A schedule that changes at every step may lag by one, or turn at its peak.
  return earlier.size != 0 && earlier.at + 2 == lr.before.size() &&
         std::fabs(jump) <= (1 + kPredictionError) * std::fabs(last.size);
}

bool begins_a_new_phase(const LrAroundRestart& lr) {
  const std::vector<LrChange> changes = changes_in(lr.after);
  if (changes.empty()) return false;
  const double first = lr.after.front();
  const double jump = first - lr.before.back();
  const double next = changes.front().size;
  return jump * next > 0 && (std::fabs(jump) <= 2 * std::fabs(next) ||
                             is_same_lr((first + next) * lr.before.back(), first * first));
}

bool falls_back_to_the_start(const LrAroundRestart& lr) {
  if (lr.after.size() < 3 || lr.before.size() < 4 || lr.after[1] == lr.after[2]) return false;
  LrAroundRestart later{lr.before, {lr.after[0]}, {lr.after[1]}};
  if (later.before.back() != lr.after[0]) later.before.push_back(lr.after[0]);
  const auto repeats_from = [&](size_t start) {
    return lr.after[1] == lr.before[start] && lr.after[2] == lr.before[start + 1];
  };
  const bool is_back =
      std::fabs(lr.after[1] - lr.after[0]) > 2 * std::fabs(lr.after[2] - lr.after[1]);
  return (repeats_from(1) || repeats_from(2)) && !is_same_lr(lr.after[0], lr.before[0]) &&
         (is_back || !starts_where_it_was(later));
}

bool goes_on_unbroken(const LrAroundRestart& lr) {
  std::vector<double> all = lr.before;
  // The saved lr is the first one after the restart, and no step of its own.
  const bool is_saved_twice =
      all.size() > 1 && all.back() == lr.after.front() && all.back() != all[all.size() - 2];
  all.insert(all.end(), lr.after.begin() + (is_saved_twice ? 1 : 0), lr.after.end());
  const std::vector<LrChange> changes = changes_in(all);
  const size_t old = changes_in(lr.before).size();
  if (old == 0) return false;
  // From position 0 again, the run's own formula would have repeated its first change by now.
  if (changes.size() == old) return changes.front().at < lr.after.size();
  for (size_t index = old; index < std::min(changes.size(), old + 3); ++index) {
    if (!follows(index > 1 ? changes[index - 2] : LrChange{}, changes[index - 1], changes[index],
                 all[changes[index - 1].at]))
      return false;
  }
  return true;
}

}  // namespace optbench::verify
