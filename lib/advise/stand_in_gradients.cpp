#include "lib/advise/stand_in_gradients.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "lib/workload/distributions.h"

namespace optbench::advise {
namespace {

using reference::Purpose;
using reference::RandomStream;

constexpr size_t kTableLength = size_t{1} << 14;
// The deviation of the logarithm of a row's gradient, from one step to the next.
constexpr float kLoudnessSigma = 0.75F;
// Wandering gradients end this many times smaller than they begin.
constexpr float kShrinkage = 3;

std::vector<float> normal_values(uint64_t stream, size_t count, float deviation) {
  std::vector<float> values(count);
  workload::fill_normal(RandomStream(0, Purpose::spread_radius, stream, 0),
                        RandomStream(0, Purpose::spread_angle, stream, 0), 0, deviation, values);
  return values;
}

// Values whose logarithms are normal, and whose root mean square is 1.
std::vector<float> log_normal_values(uint64_t stream, size_t count, float sigma) {
  std::vector<float> exponents = normal_values(stream, count, sigma);
  for (float& exponent : exponents) exponent -= sigma * sigma;
  std::vector<float> values(count, 1);
  workload::multiply_by_exp(exponents, values);
  return values;
}

}  // namespace

// The random choices of one block in one step.
class StandInGradients::Draws {
 public:
  Draws(const RandomStream& stream, int64_t block) : stream_(stream), next_(block * kBlock) {}

  size_t below(size_t count) { return stream_.at(next_++) % count; }

 private:
  const RandomStream& stream_;
  int64_t next_;
};

StandInGradients::StandInGradients(ProbeBlocks blocks, Course course, int64_t steps, uint64_t seed)
    : GradientSource({}),
      blocks_(std::move(blocks)),
      course_(course),
      steps_(steps),
      seed_(seed),
      noise_(normal_values(0, kTableLength + kBlock, 1)),
      loudness_(log_normal_values(1, kTableLength, kLoudnessSigma)) {}

void StandInGradients::fill_leaf(int64_t iteration, size_t tensor, const workload::Leaf& /*leaf*/,
                                 const ElementMap& elements, std::span<float> values) const {
  const RandomStream stream(seed_, Purpose::resampled_steps, tensor,
                            static_cast<uint64_t>(iteration));
  const float size =
      1 / (1 + (kShrinkage - 1) * static_cast<float>(iteration) / static_cast<float>(steps_));
  // A probe has one rank, so its slices are contiguous and are made of whole blocks.
  for (int64_t index = elements.first / kBlock; !values.empty(); ++index) {
    const SampledBlock& block = *blocks_[tensor][static_cast<size_t>(index)];
    const std::span<float> own = values.first(kBlock);
    values = values.subspan(kBlock);
    Draws draws(stream, index);
    if (block.recorded.empty()) {
      simulate(block, draws, own);
    } else {
      resample(block, iteration, draws, own);
    }
    if (course_ == Course::steady) continue;
    const float factor = draws.below(2) == 0 ? size : -size;
    for (float& value : own) value *= factor;
  }
}

// The recorded steps come in turn, and then at random. A wandering run draws only from the later
// half, so that large early gradients, and rows that only those steps reached, do not come back.
void StandInGradients::resample(const SampledBlock& block, int64_t iteration, Draws& draws,
                                std::span<float> values) const {
  const size_t count = block.recorded.size() / kBlock;
  const size_t first = course_ == Course::steady ? 0 : count / 2;
  auto step = static_cast<size_t>(iteration - 1);
  if (step >= count) step = first + draws.below(count - first);
  std::ranges::copy(std::span(block.recorded).subspan(step * kBlock, kBlock), values.begin());
}

void StandInGradients::simulate(const SampledBlock& block, Draws& draws,
                                std::span<float> values) const {
  std::ranges::copy(block.mean, values.begin());
  const size_t length = kBlock / block.gaps.size();
  const float* noise = noise_.data() + draws.below(kTableLength);
  for (size_t row = 0; row < block.gaps.size(); ++row) {
    const float gap = block.gaps[row];
    if (static_cast<float>(draws.below(kTableLength)) * gap >= kTableLength) continue;
    // A row that seldom has a gradient has a larger one, so that its mean square is the same.
    const float loudness = loudness_[draws.below(kTableLength)] * std::sqrt(gap);
    for (size_t i = row * length; i < (row + 1) * length; ++i)
      values[i] += loudness * block.deviation[i] * noise[i];
  }
}

void invent_gradients(uint64_t position, SampledBlock& block) {
  // The spread and the signal are those of the pattern `wide`. The size is large for a gradient, so
  // that eps hides no underflow.
  constexpr float kSigma = 2;
  constexpr float kSignal = 0.3F;
  constexpr float kSize = 1e-2F;
  block.deviation = log_normal_values(2 * position + 2, kBlock, kSigma);
  block.mean = normal_values(2 * position + 3, kBlock, kSignal);
  for (size_t i = 0; i < block.mean.size(); ++i) block.mean[i] *= block.deviation[i] *= kSize;
  block.gaps = {1};
  if (position % 4 != 3) return;
  block.gaps = {1, 10, 100, 300};
  std::fill(block.mean.begin() + kBlock / 4, block.mean.end(), 0.0F);
}

}  // namespace optbench::advise
