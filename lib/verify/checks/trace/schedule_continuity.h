// Whether a group's lr goes on, after a restart, from where it was.
#pragma once

#include <vector>

namespace optbench::verify {

struct LrAroundRestart {
  // The lr of each step of the old launch up to the checkpoint, and then the saved lr if that
  // differs. Neither `before` nor `after` is ever empty.
  std::vector<double> before;
  // The lrs that the first step after the restart may have: the one in each state saved at the
  // checkpoint, and the one that the old launch used next, if it ran on.
  std::vector<double> known;
  std::vector<double> after;  // the lr of each step after the restart
};

// Whether the first lr after the restart is a known one, or one change further on, since a job may
// save before it changes its lr.
bool starts_where_it_was(const LrAroundRestart& lr);

// Whether the lr's jump at the restart is like its next change, as when a job that sets its own lr
// saves just before a decay begins.
bool begins_a_new_phase(const LrAroundRestart& lr);

// Whether the lr jumps, one step after the restart, to the values that the run began with. A loaded
// optimizer brings the first lr with it, even where the job has lost its place in the schedule.
bool falls_back_to_the_start(const LrAroundRestart& lr);

// Whether the lrs are those of an unbroken run, as far as their past shows. A scheduler that lost
// its position gives such lrs only if its formula makes up for the loss, or ignores the position.
bool goes_on_unbroken(const LrAroundRestart& lr);

}  // namespace optbench::verify
