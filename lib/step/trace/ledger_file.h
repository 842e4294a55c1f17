// One rank's account of the backward passes of a recorded step. See docs/trace.schema.json.
#pragma once

#include <filesystem>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/core/dtype.h"
#include "lib/core/shape.h"
#include "lib/step/trace/job_facts.h"

namespace optbench::subject {

// A tensor's values at its first few probes. Ranks may keep different numbers of probes, but probe
// j is the same element of the logical tensor on all of them.
using Probes = std::vector<float>;

struct LedgerEntry {
  Shape shape;
  // What backward passes added on this rank: zero at a probe that lies on another.
  std::vector<Probes> rows;
  std::vector<int64_t> passes;  // the pass of each row, from 0. A pass may have several rows.
  DType dtype = DType::fp32;    // the coarsest in which they are summed
  int64_t listings = 0;         // further additions, for elements that a sparse row lists again
  std::optional<std::vector<int>> ranks;  // those whose passes are summed, ascending
  std::optional<int64_t> copies;          // how many of those compute the same gradient
  std::string unseen;                     // why the rows are not all of the gradient, if so

  // The name, in the step's file, of what the optimizer updates for it. Empty if nothing.
  std::string holder;
  double clipped_by = 1;  // the factor of the clipping calls that were seen
  double clamp = std::numeric_limits<double>::infinity();  // the limit of a clamp that was seen
  bool is_stale = false;  // a pass read it through a cast that was made before an earlier step
  // The next three are empty if the rank has none, and NaN at a probe that lies on another rank.
  Probes grad;  // as the optimizer got it
  Probes kept;  // the weight that the optimizer had before the step
  Probes read;  // the weight that the model computed with, if that is another tensor
  DType read_dtype = DType::fp32;
};

struct LedgerFile {
  // Throws InputError, naming the file, if it is malformed.
  explicit LedgerFile(const std::filesystem::path& path);

  std::map<std::string, LedgerEntry> tensors;
  // For each pass, the largest constant that its loss was multiplied by, where the graph shows
  // that.
  std::vector<std::optional<double>> loss_factors;
  std::vector<int64_t> handovers;  // each number of passes after which another optimizer stepped
  std::vector<int64_t> shared;     // the passes that also reached another optimizer's tensors
  std::string unseen;              // why the file lacks some of the step's passes, if it does
  double loss_scale = 1;           // that the passes carry
  double next_loss_scale = 1;      // that a trainer changes it to within the step
  std::optional<double> factor;    // that the trainer undertakes to multiply their sum by
  std::optional<AskedSetting> max_value;  // a limit on each element that no call was seen to apply
};

// Where a step file's ledger is, if it has one.
std::filesystem::path ledger_path(const std::filesystem::path& step_file);

}  // namespace optbench::subject
