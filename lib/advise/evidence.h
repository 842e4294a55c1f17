// What a trace or a checkpoint tells of a job, in one form for both.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lib/advise/sampled_block.h"
#include "lib/core/precision.h"
#include "lib/workload/model.h"

namespace optbench::advise {

// A run of a tensor's elements that can be read: all of it, or one rank's sample of its shard.
struct Part {
  size_t tensor = 0;
  int64_t length = 0;
};

// A block of a part. Only a part's last block is shorter than kBlock.
struct BlockPlace {
  size_t part = 0;
  int64_t first = 0;
  int64_t length = 0;
};

struct Evidence {
  std::string kind = "none";  // or "trace" or "checkpoint"
  std::string place;
  std::string description;  // a sentence, for the user
  std::vector<std::string> notes;

  workload::Model model;             // the trained tensors, whole
  std::vector<bool> has_exact_name;  // for each of them
  std::vector<Algorithm> rules;      // for each of them; empty if the evidence has no optimizer
  std::vector<Hyperparameters> settings;  // for each rule, those that are hardest on a format
  // The lowest of the groups' peak rates, since that is the hardest on narrow weights; 0 if no
  // group is known to have had one above 0.
  double lr = 0;
  std::optional<Storage> storage;  // of the largest tensor
  int shards = 1;                  // the ranks that share one copy of the state

  std::vector<Part> parts;
  int64_t most_blocks = 4096;  // that one call of `read` may ask for
  // The places must ascend. A block has no gradients if the evidence has none for it.
  std::function<std::vector<SampledBlock>(std::span<const BlockPlace>)> read;

  // Takes in one group's peak learning rate.
  void note_peak_lr(double peak) {
    if (peak > 0 && (lr == 0 || peak < lr)) lr = peak;
  }
};

// Both throw InputError. Neither reads a tensor's values yet.
Evidence evidence_of_trace(const std::string& folder);
Evidence evidence_of_checkpoint(const std::string& place, const std::string& python);

// Repeats the values until they fill a block. Gives nothing if one of them is not finite.
std::vector<float> whole_block(std::span<const float> values);

}  // namespace optbench::advise
