// What is known of a few neighbouring weights and of their gradients. Drift depends on time and on
// the gradients' sizes, and hardly on the model's size, so some hundred blocks stand for a model.
#pragma once

#include <cstdint>
#include <vector>

namespace optbench::advise {

// A whole number of any format's blocks.
inline constexpr int64_t kBlock = 256;

struct SampledBlock {
  std::vector<float> weights;  // kBlock values, or none if they are not known

  // A trace gives the gradients themselves: kBlock values for each recorded step, in order.
  std::vector<float> recorded;

  // Other evidence gives only each element's mean gradient and the deviation from that mean.
  std::vector<float> mean;
  std::vector<float> deviation;
  // The block is cut into equal rows, and each has the mean number of steps from one deviation to
  // the next. That is 1 for most tensors, and far more for the embedding of a rare token.
  std::vector<float> gaps;

  bool has_gradients() const { return !recorded.empty() || !deviation.empty(); }
};

}  // namespace optbench::advise
