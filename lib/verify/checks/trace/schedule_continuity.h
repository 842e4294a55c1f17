// Whether a group's lr goes on, after a restart, from where it was.
#pragma once

#include <vector>

namespace optbench::verify {

struct LrAroundRestart {
  // Of each step of the old launch up to the checkpoint, and then the saved lr if that is another.
  // It is never empty, nor is `after`.
  std::vector<double> before;
  // What the next step may have: the lr in each state of that moment, and the one that the job
  // used if it ran on.
  std::vector<double> known;
  std::vector<double> after;  // of each step after the restart
};

// A job may save before it changes its lr, so the first may be one change further on.
bool starts_where_it_was(const LrAroundRestart& lr);

// Whether the first change is like the next, as when a job that sets its own lr saves just before
// that first falls.
bool begins_a_new_phase(const LrAroundRestart& lr);

// Whether it jumps, one step after the restart, to the values that the run began with. A loaded
// optimizer brings the first lr with it, even where the job has lost its place in the schedule.
bool falls_back_to_the_start(const LrAroundRestart& lr);

// Whether it is what an unbroken run would have had, as far as its past shows. A scheduler that
// lost its position gives that only if its formula makes up for it, or does not depend on it.
bool goes_on_unbroken(const LrAroundRestart& lr);

}  // namespace optbench::verify
