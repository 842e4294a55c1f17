#include "lib/verify/schedule_continuity.h"

#include <algorithm>
#include <cmath>

namespace optbench::verify {
namespace {

// An lr may have been through fp32, as a tensor.
bool is_same_lr(double a, double b) { return std::fabs(a - b) <= 1e-6 * std::fabs(b); }

// The last changes that are not zero, latest first, and whether they were the last two steps'.
struct Changes {
  double last = 0;
  double earlier = 0;
  bool are_current = false;
};

Changes changes_in(const std::vector<double>& lrs) {
  Changes changes;
  for (size_t index = lrs.size() - 1; index > 0 && changes.earlier == 0; --index) {
    const double change = lrs[index] - lrs[index - 1];
    if (change == 0) continue;
    changes.are_current = changes.last != 0 && index + 2 == lrs.size();
    (changes.last == 0 ? changes.last : changes.earlier) = change;
  }
  return changes;
}

}  // namespace

bool starts_where_it_was(const LrAroundRestart& lr) {
  const double first = lr.after.front();
  if (std::any_of(lr.known.begin(), lr.known.end(), [&](double x) { return is_same_lr(first, x); }))
    return true;
  const double jump = first - lr.before.back();
  const Changes changes = changes_in(lr.before);
  // Twice the next change, whether that is like the last or grows as the last did.
  const double reach =
      2 * std::max(std::fabs(changes.last), std::fabs(2 * changes.last - changes.earlier));
  if (jump * changes.last > 0 && std::fabs(jump) <= reach) return true;
  // A smooth schedule may lag a step, or turn at its peak.
  if (changes.are_current && std::fabs(jump) <= 1.01 * std::fabs(changes.last)) return true;
  // Or a new phase may begin just here, and go on as it began.
  const double next = lr.after.size() > 1 ? lr.after[1] - first : 0;
  return jump * next > 0 && std::fabs(jump) <= 2 * std::fabs(next);
}

bool keeps_its_pace(const LrAroundRestart& lr) {
  const size_t known = lr.before.size();
  double pace = known > 1 ? lr.before[known - 1] - lr.before[known - 2] : 0;
  for (size_t index = 1; index < lr.after.size(); ++index) {
    const double change = lr.after[index] - lr.after[index - 1];
    if (!(change / pace >= 0.5 && change / pace <= 2)) return false;
    pace = change;
  }
  return lr.after.size() > 1;
}

}  // namespace optbench::verify
