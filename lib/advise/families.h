// Sorts a model's tensors into the sets that are judged, and kept in fp32, together.
#pragma once

#include <string>
#include <vector>

#include "lib/advise/evidence.h"

namespace optbench::advise {

// All vectors; or the matrices whose names end alike, as every layer's mlp.up_proj.weight does.
struct Family {
  std::string label;
  Algorithm rule{};
  bool is_vectors = false;
  // The pattern by which --fp32-state picks its matrices; empty if they have no names that fit one.
  std::string pattern;
  std::vector<size_t> tensors;
  int64_t elements = 0;

  // Its sample. The blocks are evenly spread over its tensors, and all have gradients.
  std::vector<SampledBlock> blocks;
  bool has_own_gradients = false;  // they come from the evidence, and are not invented
  bool has_own_weights = false;

  bool can_stay_in_fp32() const { return is_vectors || !pattern.empty(); }
  // A matrix rule's update depends on all of the matrix, so a sample of blocks cannot show it.
  bool can_be_judged() const { return rule_of(rule).reach != Reach::matrix; }
};

// The last two parts of a dotted name.
std::string name_ending(const std::string& name);

// The families of the evidence's tensors, the largest first, with their samples. A tensor whose
// rule is unknown is in none. Past the `most` largest, a rule's families are merged into one.
std::vector<Family> sampled_families(const Evidence& evidence, size_t most);

}  // namespace optbench::advise
