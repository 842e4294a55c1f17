// Tells the restarts of a job from new runs in the same folder, by their weights and moments.
#pragma once

#include <memory>

#include "lib/step/trace/job_log.h"
#include "lib/step/trace/trace_format.h"

namespace optbench::subject {

// A start or a load that continues from an earlier moment of the same run.
struct Restart {
  JobEvent now;
  // The earlier moments that have the same state, all of one step, with saves first. Unless
  // `is_exact`, the one moment whose weights are most alike, or none if nothing can be compared.
  std::vector<JobEvent> sources;
  bool is_exact = false;
};

// The launches, states and restarts of one run: a fresh launch and its restarts.
class JobHistory {
 public:
  // The runs in a folder, in the order of their last launches. There is always one, if only with
  // no launch. `steps` are the folder's step files. Throws InputError.
  static std::vector<JobHistory> runs_in(const std::filesystem::path& folder,
                                         const TraceFiles& steps);

  bool includes(int64_t step) const;
  // The launch that made a step; null for a step that was written with no log.
  const Launch* launch_at(int64_t step) const;
  std::vector<const Launch*> launches() const;

  std::vector<JobEvent> states;
  std::vector<Restart> restarts;
  int64_t other_runs = 0;  // in the same folder

 private:
  // The number of a step's launch, from 1; 0 for steps before the first log.
  size_t number_at(int64_t step) const;
  // Gives the run of each launch number, and finds the restarts of all runs.
  std::vector<size_t> assign_runs(const TraceFiles& steps);

  // All the folder's launches, which its runs share.
  std::shared_ptr<const std::vector<Launch>> launches_ = std::make_shared<std::vector<Launch>>();
  std::vector<bool> is_included_{true};  // by launch number: whether it is in this run
};

}  // namespace optbench::subject
