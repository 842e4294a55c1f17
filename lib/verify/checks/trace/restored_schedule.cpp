#include <fmt/format.h>

#include "lib/verify/checks/trace/restored_state.h"
#include "lib/verify/checks/trace/schedule_continuity.h"

namespace optbench::verify {
namespace {

using subject::LoggedStep;
using subject::Restart;
using subject::TraceFile;

// A job may save before its scheduler steps, and a scheduler steps once when it is made.
constexpr double kMostPositionsAhead = 2;

// The most updates that a file's tensors have behind them after it; 0 if none keeps a count.
int64_t updates_in(const TraceFile& file) {
  int64_t most = 0;
  for (size_t index = 0; index < file.tensors.size(); ++index) {
    if (file.tensors[index].storage.has_count())
      most = std::max(most, file.counts[index] - (file.header.updates(index) ? 0 : 1));
  }
  return most;
}

class ScheduleRestore {
 public:
  ScheduleRestore(const subject::Trace& trace, const Restart& restart, const TraceFile& now,
                  JobFaults& faults)
      : restart_(restart),
        now_(now),
        faults_(faults),
        is_growing_(trace.is_growing),
        old_(trace.history().launch_at(restart.sources.front().step_in_launch())),
        new_(trace.history().launch_at(restart.now.step_in_launch())),
        earliest_(restart.sources.front().step),
        latest_(earliest_) {
    for (const subject::JobEvent& source : restart.sources) {
      if (restart.is_exact && source.kind != subject::JobEvent::Kind::step &&
          source.files.contains(0))
        states_.push_back(trace.open(source, 0));
    }
    const std::shared_ptr<const TraceFile> source = trace.open(restart.sources.front(), 0);
    if (!restart.is_exact && old_ != nullptr && source) place_checkpoint(*source);
  }

  void judge() {
    if (!states_.empty() && states_.front()->lr.size() != now_.lr.size()) return;
    bool is_unbroken = false;
    bool is_as_saved = !states_.empty();
    double changes = 0;
    for (size_t group = 0; group < now_.lr.size(); ++group) {
      const std::optional<LrAroundRestart> lr = lr_around(group);
      // A group that is not logged must be as it was saved, if all that are logged are.
      if (!lr && is_as_saved && now_.lr[group] != states_.front()->lr[group])
        return blame_lr(group, states_.front()->lr[group], now_.lr[group], "is");
      if (!lr) continue;
      if (!judge_lr(group, *lr)) return;
      is_as_saved = is_as_saved && now_.lr[group] == lr->before.back();
      is_unbroken = is_unbroken || goes_on_unbroken(*lr);
      changes = std::max(changes, changes_until_checkpoint(group));
    }
    if (!is_unbroken && !is_growing_) judge_position(changes);
  }

 private:
  // No state has the checkpoint's weights. Adam's count gives its step; or else it is anywhere from
  // halfway to the most alike moment.
  void place_checkpoint(const TraceFile& source) {
    const int64_t base = old_->first_step - 1;
    const auto is_skipped = [](const LoggedStep& step) { return step.skipped; };
    const int64_t skips = std::count_if(old_->steps.begin(), old_->steps.end(), is_skipped);
    const bool is_counted = updates_in(now_) > 0;
    const int64_t step = earliest_ + updates_in(now_) - updates_in(source);
    latest_ = is_counted ? step + skips : restart_.now.step;
    earliest_ = is_counted ? step - skips : base + (earliest_ - base) / 2;
  }

  // Empty for a group that the logs do not have.
  std::optional<LrAroundRestart> lr_around(size_t group) const {
    if (old_ == nullptr || new_ == nullptr) return std::nullopt;
    LrAroundRestart lr;
    for (const LoggedStep& step : old_->steps) {
      if (group >= step.lr.size() || step.step > restart_.now.step) continue;
      if (step.step <= latest_) lr.before.push_back(step.lr[group]);
      if (step.step > earliest_ && step.step <= latest_ + 1) lr.known.push_back(step.lr[group]);
    }
    for (const std::shared_ptr<const TraceFile>& state : states_) {
      if (group >= state->lr.size()) continue;
      lr.known.push_back(state->lr[group]);
      if (state == states_.front() && (lr.before.empty() || lr.before.back() != lr.known.back()))
        lr.before.push_back(lr.known.back());
    }
    for (const LoggedStep& step : new_->steps) {
      if (step.step > restart_.now.step && group < step.lr.size())
        lr.after.push_back(step.lr[group]);
    }
    if (lr.before.empty() || lr.after.empty()) return std::nullopt;
    lr.known.push_back(lr.before.back());
    return lr;
  }

  double changes_until_checkpoint(size_t group) const {
    double changes = 0;
    for (size_t index = 1; index < old_->steps.size(); ++index) {
      const std::vector<double>& lrs = old_->steps[index].lr;
      const std::vector<double>& last = old_->steps[index - 1].lr;
      if (old_->steps[index].step <= earliest_ && group < std::min(lrs.size(), last.size()))
        changes += lrs[group] != last[group] ? 1 : 0;
    }
    return changes;
  }

  // The least by which the scheduler is ahead of a saved position, if it is not behind them all.
  std::optional<double> positions_ahead() const {
    std::optional<double> least;
    for (const std::shared_ptr<const TraceFile>& state : states_) {
      if (!state->schedule_position || !now_.schedule_position) continue;
      const double ahead = *now_.schedule_position - *state->schedule_position;
      if (ahead >= 0 && ahead <= kMostPositionsAhead)
        least = std::min(ahead, least.value_or(ahead));
    }
    return least;
  }

  // False if it has failed.
  bool judge_lr(size_t group, const LrAroundRestart& lr) {
    const bool awaits_change =
        is_growing_ && std::ranges::count(lr.after, lr.after[0]) == std::ssize(lr.after);
    // A scheduler that has stepped since the save may have set any lr.
    const bool may_be_new = positions_ahead() > 0 ||
                            (!now_.schedule_position && (awaits_change || begins_a_new_phase(lr)));
    if (!may_be_new && !starts_where_it_was(lr)) {
      blame_lr(group, lr.before.back(), lr.after[0], "is");
      return false;
    }
    if (now_.schedule_position || !falls_back_to_the_start(lr)) return true;
    blame_lr(group, lr.after[0], lr.after[1], "starts over a step later, at");
    return false;
  }

  // `changes` of the lr show at least as many steps of the scheduler, where no state has them.
  void judge_position(double changes) {
    if (!now_.schedule_position || positions_ahead()) return;
    const double position = *now_.schedule_position;
    for (const std::shared_ptr<const TraceFile>& state : states_) {
      if (const std::optional<double>& saved = state->schedule_position)
        return blame(fmt::format("the scheduler's position (last_epoch) is {:g}, and was {:g}",
                                 position, *saved),
                     "last_epoch", *saved, position);
    }
    if (states_.empty() && position == 0 && changes > 0)
      blame(
          fmt::format("the scheduler's position (last_epoch) is 0, and was at least {:g}", changes),
          "last_epoch", changes, 0);
  }

  void blame_lr(size_t group, double old, double lr, std::string_view verb) {
    blame(fmt::format("the lr of group {} {} {:g}, and was {:g}", group, verb, lr, old), "lr", old,
          lr);
  }

  void blame(const std::string& what, const char* state, double expected, double actual) {
    faults_.add(
        {"resume",
         Allowable::new_lr,
         "the lr schedule does not go on from where it was",
         fmt::format("{} goes on from {}step {}, but {}", name_of(restart_),
                     restart_.is_exact ? "" : "near ", std::min(latest_, restart_.now.step), what),
         {restart_.now.step + 1, 0, "", 0, state, expected, actual}});
  }

  const Restart& restart_;
  const TraceFile& now_;
  JobFaults& faults_;
  bool is_growing_;  // changes of the lr that are still to come may clear the restart
  const subject::Launch* old_;
  const subject::Launch* new_;
  // The steps between which the checkpoint was made.
  int64_t earliest_;
  int64_t latest_;
  std::vector<std::shared_ptr<const TraceFile>> states_;  // that it is known to be
};

}  // namespace

void judge_restored_schedule(const subject::Trace& trace, const Restart& restart,
                             const TraceFile& now, JobFaults& faults) {
  ScheduleRestore(trace, restart, now, faults).judge();
}

}  // namespace optbench::verify
