// Lines up two recorded runs: their steps, and within a step the shards that hold the same
// elements.
#pragma once

#include <functional>

#include "lib/step/trace/trace.h"

namespace optbench::verify {

// One tensor in a file of each trace. The two have saved some of the same elements.
struct ShardPair {
  const subject::TraceFile& first;
  size_t in_first;  // the tensor's index in that file
  const subject::TraceFile& second;
  size_t in_second;

  const subject::TensorRecord& first_tensor() const { return first.tensors[in_first]; }
  const subject::TensorRecord& second_tensor() const { return second.tensors[in_second]; }
};

// A value of the step that the two runs should agree on.
struct SettingPair {
  std::string name;
  Json first;
  Json second;

  // As "for fc.weight, lr is 0.1 in the first and 0.2 in the second".
  std::string text(const std::string& tensor) const;
};

// The first that differs, of the values that decide the tensor's update.
std::optional<SettingPair> differing_setting(const ShardPair& shards);

// Steps are numbered as in the second trace. Both traces must outlive the pair.
struct TracePair {
  const subject::Trace& first;
  const subject::Trace& second;

  int64_t step_in_first(int64_t step) const {
    return step - second.numbering_offset() + first.numbering_offset();
  }
  std::vector<int64_t> shared_steps() const;
  // Visits the pairs of shards of one shared step, and gives the tensors that are in no pair.
  std::set<std::string> visit(int64_t step, const std::function<void(const ShardPair&)>& see) const;
};

}  // namespace optbench::verify
