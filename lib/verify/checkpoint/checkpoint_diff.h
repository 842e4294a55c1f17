// Compares two checkpoints by logical tensor. Of one step, they must hold the same state; of two
// steps, the later must be one that the earlier can lead to.
#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/step/checkpoint/checkpoint.h"

namespace optbench::verify {

struct StateDifference {
  // One word: missing, added, swapped, reset, truncated, rounded, reordered, changed, count or
  // settings.
  std::string kind;
  std::string tensor;  // empty if it is of the whole optimizer
  std::string array;
  std::string text;
};

struct CheckpointDifference {
  enum class Verdict : uint8_t { same, continues, different, undecided };

  Verdict verdict() const;
  void add(StateDifference difference) { differences.push_back(std::move(difference)); }

  // The steps from the earlier to the later; 0 if they were compared as one step.
  int64_t steps_apart = 0;
  bool is_reversed = false;  // the second is the earlier
  int64_t tensors = 0;
  int64_t compared = 0;  // values
  std::vector<StateDifference> differences;
  std::vector<std::string> doubts;  // each leaves it without a verdict, unless something differs
  std::vector<std::string> notes;
  std::vector<std::string> not_compared;
};

std::string_view name_of(CheckpointDifference::Verdict verdict);

// Throws InputError for a damaged file.
CheckpointDifference diff_checkpoints(subject::Checkpoint& first, subject::Checkpoint& second,
                                      ThreadPool& pool);

}  // namespace optbench::verify
