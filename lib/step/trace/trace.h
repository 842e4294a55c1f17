#pragma once

#include <functional>
#include <memory>
#include <set>

#include "lib/step/trace/job_history.h"
#include "lib/step/trace/shared_tensors.h"
#include "lib/step/trace/trace_file.h"
#include "lib/step/trace/trace_format.h"

namespace optbench::subject {

// The files of one recorded run. No file stays open.
class Trace {
 public:
  // Both read every header, so that bad input is an InputError before anything is judged. The
  // first takes the last run, if the folder holds several; the second, the run in `history`.
  explicit Trace(std::filesystem::path place, const Variants& variants = {});
  Trace(std::filesystem::path place, const Variants& variants, TraceFiles files,
        JobHistory history);

  const std::filesystem::path& place() const { return place_; }
  // Empty if the job ended before the first step that was to be recorded.
  const TraceFiles& files() const { return files_; }
  int64_t first_step() const { return files_.empty() ? 0 : files_.begin()->first; }
  int64_t last_step() const { return files_.empty() ? 0 : files_.rbegin()->first; }
  // How much higher the steps' numbers are than if the run had had a folder of its own.
  int64_t numbering_offset() const;
  const JobHistory& history() const { return *history_; }
  std::vector<std::filesystem::path> paths() const;
  // Both overloads return null if the trace has no such file.
  std::shared_ptr<const TraceFile> open(int64_t iteration, int rank) const;
  std::shared_ptr<const TraceFile> open(const JobEvent& moment, int rank) const;
  // A copy of this trace that has only one iteration, and no history.
  Trace only(int64_t iteration) const;

  bool is_whole_at(int64_t iteration) const { return !missing_.contains(iteration); }
  // Text such as "step 3 has no file of rank 1"; empty if every step has all its ranks.
  std::string missing_ranks() const;
  // The same, in two parts: the last steps of launches that were killed before every rank had
  // written its file, and all other steps.
  std::string ranks_cut_off() const;
  std::string ranks_lost() const;

  std::string name;  // its place, and which run if several of that place are judged
  // What else its folder holds and is not judged, and why.
  std::vector<std::pair<std::string, std::string>> left_out;
  // The job is still running, so a rule about how it ends does not apply yet.
  bool is_growing = false;

  int world_size = 1;  // the largest of any step
  std::string producer;
  Algorithm algorithm{};
  Variants declared;  // the variants that the caller or the last file declared
  std::set<std::string> warnings;
  // Tensors whose elements cannot be located: a sampled shard, not whole rows, with no shape given.
  std::set<std::string> unplaced;
  // Names under which several ranks hold different tensors, and not replicas.
  std::set<std::string> private_tensors;
  // By iteration: the first value that no job can intend, such as a negative lr, and its rank.
  std::map<int64_t, std::pair<std::string, int>> impossible;
  // The first step at which the ranks have models of one shape, and yet share no tensor.
  std::optional<int64_t> apart_at;
  // If set, it names the tensors that each rank holds for itself, whatever the files say.
  std::function<bool(const std::string&)> is_unshared;

 private:
  // By name and offset: the first rank of an iteration that holds the shard.
  using Holders = std::map<std::pair<std::string, Shape>, int>;

  void read_run(JobHistory history);
  bool is_cut_off(int64_t iteration, int rank) const;
  void read_headers(int64_t iteration, const std::map<int, std::filesystem::path>& ranks);
  void note_problems(const TraceFile& file, Holders& holders);

  std::filesystem::path place_;
  Variants variants_;
  TraceFiles files_;
  SharedTensors shared_;
  std::shared_ptr<const JobHistory> history_;
  std::map<int64_t, int> missing_;  // the first rank that an iteration lacks
};

}  // namespace optbench::subject
