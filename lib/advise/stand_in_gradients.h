// Gradients for a run that is far longer than the evidence, made from sampled blocks.
#pragma once

#include <span>

#include "lib/advise/sampled_block.h"
#include "lib/workload/gradient_source.h"

namespace optbench::advise {

// A real job lies between the two, and each shows errors that the other hides.
enum class Course : uint8_t {
  // Each element keeps its mean gradient. Rounding to nearest then errs the same way at each step.
  steady,
  // Each step has a random sign, so a weight gets only as far as a random walk does, and rounding
  // noise is not lost beside a large update. The gradients also shrink, as they do in training, so
  // the second moment has to decay.
  wandering
};

// For each tensor of a probe, its blocks. All of them must have gradients.
using ProbeBlocks = std::vector<std::vector<const SampledBlock*>>;

class StandInGradients final : public workload::GradientSource {
 public:
  // The blocks must outlive it.
  StandInGradients(ProbeBlocks blocks, Course course, int64_t steps, uint64_t seed);

  int parts(size_t /*tensor*/) const override { return 1; }
  int64_t tokens(int64_t /*iteration*/, int /*microbatch*/) const override { return 1; }
  void fill_leaf(int64_t iteration, size_t tensor, const workload::Leaf& leaf,
                 const ElementMap& elements, std::span<float> values) const override;

 private:
  class Draws;

  void resample(const SampledBlock& block, int64_t iteration, Draws& draws,
                std::span<float> values) const;
  void simulate(const SampledBlock& block, Draws& draws, std::span<float> values) const;

  ProbeBlocks blocks_;
  Course course_;
  int64_t steps_;
  uint64_t seed_;
  // Tables that each step reads at a random place, which is far cheaper than drawing every value.
  std::vector<float> noise_;
  std::vector<float> loudness_;
};

// Gives the block heavy-tailed gradients, for a tensor whose own are not known. `position` counts
// such blocks; every fourth has rows that seldom get a gradient.
void invent_gradients(uint64_t position, SampledBlock& block);

}  // namespace optbench::advise
