// For each group of a recorded job: whether its decay and its eps were ever large enough for the
// step bound to notice their loss.
#pragma once

#include <map>
#include <mutex>

#include "lib/verify/bounds/slice_judge.h"

namespace optbench::verify {

class TermVisibility {
 public:
  void begin_step(const RunLayout& layout, const StepHeader& header);
  // Before and after a slice is judged, from any thread.
  void prepare(const StepSlice& slice, ThreadTally& tally);
  void take(const StepSlice& slice, const ThreadTally& tally);

  void add_to(Findings& findings) const;

 private:
  struct Term {
    bool is_asked = false;
    bool is_seen = false;
  };
  struct Group {
    std::string name;
    Term decay;
    Term eps;
  };

  std::mutex mutex_;
  // By their first tensor, since a group's number may differ between ranks.
  std::map<std::string, Group> groups_;
  std::vector<Group*> current_;  // by number
};

}  // namespace optbench::verify
