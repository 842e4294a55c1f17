// Decides which runs in a folder are judged. A job's folder holds its first optimizer's trace; its
// other optimizers' are in optimizer-N, and a process that could not be recorded leaves a log in
// unrecorded-N.
#pragma once

#include "lib/step/trace/trace.h"

namespace optbench::subject {

// Each place is a job's folder, or a folder of those. Of a job that was watched, it gives every run
// that the newest watch took part in; of any other, the last run. Throws InputError for a place
// with no trace.
std::vector<Trace> find_traces(const std::vector<std::string>& places, const Variants& variants);

// Whether find_traces would find anything in the place.
bool has_traces(const std::filesystem::path& place);

// The highest id of a watch that recorded in a job's folder; 0 if none did.
int64_t newest_watch_in(const std::filesystem::path& folder);

// The runs that one watch took part in. It is empty if that watch recorded nothing.
std::vector<Trace> traces_of_watch(const std::filesystem::path& folder, int64_t watch,
                                   const Variants& variants);

// Follows the runs of a watch whose job is still writing them.
class GrowingTraces {
 public:
  GrowingTraces(std::filesystem::path folder, int64_t watch, const Variants& variants)
      : folder_(std::move(folder)), watch_(watch), variants_(variants) {}

  // The runs that have grown since the last call, each with only its new steps and a few before
  // them. A step that some rank has yet to write is held back, and so is a restart that is only a
  // few steps old.
  std::vector<Trace> news();

 private:
  struct Progress {
    int64_t first_step = 0;  // where the next call begins
    int64_t last_step = 0;   // the last that was handed out
    size_t records = 0;  // a count that rises whenever the run gains a step, a state or an error
  };

  std::filesystem::path folder_;
  int64_t watch_;
  Variants variants_;
  // By a run's folder and the first step of its first launch.
  std::map<std::pair<std::filesystem::path, int64_t>, Progress> progress_;
};

}  // namespace optbench::subject
