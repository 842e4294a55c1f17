// Tells the restarts of a job from new runs in the same folder, by their weights and moments.
#pragma once

#include "lib/step/trace/job_log.h"
#include "lib/step/trace/trace_format.h"

namespace optbench::subject {

// A start or a load that goes on from an earlier part of its run.
struct Restart {
  Moment now;
  // The moments whose state it has, all of one step; a save comes first. If `is_exact` is false,
  // the one whose weights are most like its own; and none where nothing can be compared.
  std::vector<Moment> sources;
  bool is_exact = false;
};

// The last run in a folder. A run is a launch from fresh weights, and its restarts.
class JobHistory {
 public:
  JobHistory() = default;
  // `steps` are the folder's step files. Throws InputError.
  JobHistory(const std::filesystem::path& folder, const TraceFiles& steps);

  bool includes(int64_t step) const;
  // The launch that a step is of; null for one that was written with no log.
  const Launch* launch_at(int64_t step) const;
  std::vector<const Launch*> launches() const;

  std::vector<Moment> states;
  std::vector<Restart> restarts;
  int64_t other_runs = 0;

 private:
  // 0 for steps before the first log.
  size_t number_at(int64_t step) const;

  std::vector<Launch> launches_;
  std::vector<bool> is_included_{true};  // by that number
};

}  // namespace optbench::subject
