// Which tensor of one checkpoint is which of the other. Names decide where both have them, and else
// equal values do; shapes alone never.
#pragma once

#include "lib/verify/checkpoint/array_prints.h"
#include "lib/verify/checkpoint/checkpoint_diff.h"

namespace optbench::verify {

struct TensorPair {
  const subject::SavedTensor* first = nullptr;
  const subject::SavedTensor* second = nullptr;

  // An exact one, if either has it.
  const std::string& name() const { return (first->has_exact_name ? first : second)->name; }
};

struct ArrayPair {
  TensorPair tensors;
  const subject::SavedArray* first = nullptr;
  const subject::SavedArray* second = nullptr;

  // As "exp_avg of fc.weight".
  std::string title() const { return first->key + " of " + tensors.name(); }
  StateDifference difference(std::string kind, const std::string& rest) const {
    return {std::move(kind), tensors.name(), first->key, title() + " " + rest};
  }
};

// A checkpoint with no names keeps a tensor's moments and its weight apart, so each is paired
// alone.
struct Pairing {
  std::vector<TensorPair> states;
  std::vector<ArrayPair> arrays;
};

// What has no partner is added to `found`. Values cannot pair the tensors of two different steps.
Pairing pair_tensors(subject::Checkpoint& first, subject::Checkpoint& second, bool are_of_one_step,
                     ArrayPrints& prints, CheckpointDifference& found);

}  // namespace optbench::verify
