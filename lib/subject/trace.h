#pragma once

#include <memory>
#include <set>

#include "lib/subject/trace_file.h"
#include "lib/subject/trace_format.h"

namespace optbench::subject {

// The files of one recorded run. None stays open.
class Trace {
 public:
  // Reads every header, so that bad input is an InputError before anything is judged.
  explicit Trace(std::filesystem::path place, const Variants& variants = {});

  const std::filesystem::path& place() const { return place_; }
  const TraceFiles& files() const { return files_; }
  std::vector<std::filesystem::path> paths() const;
  // Null if it has no such file.
  std::shared_ptr<const TraceFile> open(int64_t iteration, int rank) const;
  // The same trace, with just that iteration.
  Trace only(int64_t iteration) const;

  bool is_whole_at(int64_t iteration) const { return !missing_.contains(iteration); }
  // As "step 3 has no file of rank 1"; empty if every step has all its ranks.
  std::string missing_ranks() const;

  int world_size = 1;  // the largest
  std::string producer;
  Algorithm algorithm{};
  Variants declared;  // by the caller, or by the last file
  std::set<std::string> warnings;
  // Tensors with a sampled shard that is not whole rows, and whose shape is not given.
  std::set<std::string> unplaced;

 private:
  void take_notes(const TraceFile& file);

  std::filesystem::path place_;
  Variants variants_;
  TraceFiles files_;
  std::map<int64_t, int> missing_;  // the first rank that an iteration lacks
};

// Each place is a trace, or a folder of traces. Throws InputError if one has none.
std::vector<Trace> find_traces(const std::vector<std::string>& places, const Variants& variants);

}  // namespace optbench::subject
