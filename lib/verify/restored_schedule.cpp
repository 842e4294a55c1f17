#include "lib/verify/restored_schedule.h"

#include <fmt/format.h>

#include "lib/verify/restored_state.h"
#include "lib/verify/schedule_continuity.h"

namespace optbench::verify {
namespace {

using subject::LoggedStep;
using subject::Restart;
using subject::TraceFile;
using States = std::vector<std::shared_ptr<const TraceFile>>;

constexpr size_t kStepsAfterRestart = 4;
// A job may save before its scheduler steps, and a scheduler steps once when it is made.
constexpr double kMostPositionsAhead = 2;

// Empty for a group that the logs do not have.
std::optional<LrAroundRestart> lr_around(const subject::JobHistory& history, const Restart& restart,
                                         const States& states, size_t group) {
  const int64_t saved_at = restart.sources.front().step;
  const subject::Launch* old = history.launch_at(restart.sources.front().step_in_launch());
  const subject::Launch* fresh = history.launch_at(restart.now.step_in_launch());
  if (old == nullptr || fresh == nullptr) return std::nullopt;
  LrAroundRestart lr;
  for (const LoggedStep& step : old->steps) {
    if (group >= step.lr.size()) continue;
    if (step.step <= saved_at) lr.before.push_back(step.lr[group]);
    if (step.step == saved_at + 1 && step.step <= restart.now.step)
      lr.known.push_back(step.lr[group]);
  }
  for (const std::shared_ptr<const TraceFile>& state : states) {
    if (group >= state->lr.size()) continue;
    lr.known.push_back(state->lr[group]);
    if (state == states.front() && (lr.before.empty() || lr.before.back() != lr.known.back()))
      lr.before.push_back(lr.known.back());
  }
  for (const LoggedStep& step : fresh->steps) {
    if (step.step > restart.now.step && group < step.lr.size() &&
        lr.after.size() < kStepsAfterRestart)
      lr.after.push_back(step.lr[group]);
  }
  if (lr.before.empty() || lr.after.empty()) return std::nullopt;
  lr.known.push_back(lr.before.back());
  return lr;
}

void blame_schedule(const Restart& restart, const std::string& what, const char* state,
                    double expected, double actual, JobFaults& faults) {
  faults.add({"resume",
              Allowable::new_lr,
              "the lr schedule does not go on from where it was",
              fmt::format("{} goes on from step {}, but {}", name_of(restart),
                          restart.sources.front().step, what),
              {restart.now.step + 1, 0, "", 0, state, expected, actual, std::nullopt}});
}

// The first saved position, if the scheduler has come back to none of them.
std::optional<double> lost_position(const States& states, const TraceFile& now) {
  std::optional<double> lost;
  for (const std::shared_ptr<const TraceFile>& state : states) {
    if (!state->schedule_position || !now.schedule_position) continue;
    const double ahead = *now.schedule_position - *state->schedule_position;
    if (ahead >= 0 && ahead <= kMostPositionsAhead) return std::nullopt;
    if (!lost) lost = state->schedule_position;
  }
  return lost;
}

}  // namespace

void judge_restored_schedule(const subject::Trace& trace, const Restart& restart,
                             const TraceFile& now, JobFaults& faults) {
  States states;
  for (const subject::Moment& source : restart.sources) {
    if (source.kind != subject::Moment::Kind::step && source.files.contains(0))
      states.push_back(trace.open(source, 0));
  }
  const bool has_same_groups = states.empty() || states.front()->lr.size() == now.lr.size();
  bool keeps_pace = false;
  bool is_as_saved = !states.empty();
  for (size_t group = 0; has_same_groups && group < now.lr.size(); ++group) {
    const std::optional<LrAroundRestart> lr = lr_around(trace.history(), restart, states, group);
    const double old = lr ? lr->before.back() : (is_as_saved ? states.front()->lr[group] : 0);
    // A group that is not logged must be as it was saved, if all that are logged are.
    if (lr ? !starts_where_it_was(*lr) : is_as_saved && now.lr[group] != old)
      return blame_schedule(
          restart,
          fmt::format("the lr of group {} is {:g}, and was {:g}", group, now.lr[group], old), "lr",
          old, now.lr[group], faults);
    is_as_saved = is_as_saved && now.lr[group] == old;
    keeps_pace = keeps_pace || (lr && keeps_its_pace(*lr));
  }
  const std::optional<double> old = lost_position(states, now);
  if (keeps_pace || !old) return;
  blame_schedule(restart,
                 fmt::format("the scheduler's position (last_epoch) is {:g}, and was {:g}",
                             now.schedule_position.value(), *old),
                 "last_epoch", *old, now.schedule_position.value(), faults);
}

}  // namespace optbench::verify
