// Whether a group's lr goes on, after a restart, from where it was.
#pragma once

#include <optional>
#include <vector>

namespace optbench::verify {

struct LrAroundRestart {
  // Of each step up to the checkpoint, and then the saved lr if that is another. Never empty.
  std::vector<double> before;
  // What the next step may have: the lr in each state of that moment, and the one that the job
  // used if it ran on.
  std::vector<double> known;
  std::vector<double> after;  // of the first few steps after the restart; never empty
};

// A job may save before its scheduler steps, so the first lr may be one change further on.
bool starts_where_it_was(const LrAroundRestart& lr);

// Whether it keeps changing at the pace that it had, which a scheduler that lost its position can
// do only if its formula makes up for that.
bool keeps_its_pace(const LrAroundRestart& lr);

}  // namespace optbench::verify
