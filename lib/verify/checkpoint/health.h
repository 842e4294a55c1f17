// Judges a checkpoint alone: it fails on what no honest run can hold. docs/reference/checkpoints.md
// has the checks.
#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/step/checkpoint/checkpoint.h"
#include "lib/verify/allowances.h"
#include "lib/verify/findings.h"

namespace optbench::verify {

// The figures of one tensor that has moments.
struct TensorHealth {
  std::string name;
  bool has_exact_name = true;
  Shape shape;
  size_t group = 0;
  std::optional<int64_t> count;
  std::vector<std::pair<std::string, std::string>> formats;  // by array, as "fp32 (through bf16)"
  std::optional<double> weight_rms;
  std::optional<double> direction_rms;  // of an update, in units of the lr and without the decay
  std::optional<double> update_rms;     // at the saved lr, or at its peak if it has decayed to 0
  std::optional<double> ratio;          // the largest |m| / sqrt(v)
  std::optional<double> ratio_limit;
  std::optional<double> stalled;      // the share of v that cannot decay
  std::optional<double> underflowed;  // the share of v that is zero under a live m
};

struct CheckpointHealth {
  std::filesystem::path place;
  std::string kind;
  std::vector<std::string> rules;
  int ranks = 1;
  std::optional<int64_t> step;
  std::vector<TensorHealth> tensors;
};

// Throws InputError for a damaged file.
CheckpointHealth check_health(subject::Checkpoint& checkpoint, const Allowances& allowances,
                              ThreadPool& pool, Findings& findings);

}  // namespace optbench::verify
