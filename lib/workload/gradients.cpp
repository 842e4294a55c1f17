// The synthetic patterns. The first seven start at an expected norm of 0.5, so that the default
// clipping at 1 does not hide them.
//   gaussian   normal noise around a mean that each element keeps, of 0.3 times the deviation
//   uniform    uniform and not negative
//   wide       gaussian, times a log-normal scale of sigma 2 that each element keeps
//   decaying   gaussian, shrinking 30-fold over the run
//   sparse     gaussian; half of the rows are always zero, and 3 in 4 other elements at each step
//   spiky      gaussian; on one step in 64, one element in 64 is 1,000 times larger
//   noise      normal with no mean, so the weights only wander and rounding is a larger share of
//              their update
//   zeros      zeros of both signs
//   subnormal  values that are subnormal, or whose squares are
//   ties       midpoints between neighbouring values of bf16, fp16 or FP8
//   huge       gaussian, with some values whose squares overflow
//   nonfinite  gaussian, with an infinity or a NaN on every third step
#include "lib/workload/gradients.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <stdexcept>
#include <utility>
#include <vector>

#include "lib/workload/distributions.h"
#include "lib/workload/parallel_roles.h"

namespace optbench::workload {
namespace {

using reference::Purpose;
using reference::RandomStream;

// Each element keeps a mean of its own, this share of the noise, so that weights go somewhere.
constexpr float kSignal = 0.3F;
constexpr float kWideSigma = 2;
constexpr float kWideGain = 0.018315639F;  // exp(-sigma^2): the scales' root mean square, inverted
constexpr float kLogOfDecay = 3.4011974F;  // ln 30
constexpr uint32_t kLiveRowOdds = 2;
constexpr uint32_t kLiveElementOdds = 4;
constexpr uint32_t kBurstStepOdds = 64;
constexpr uint32_t kBurstElementOdds = 64;
constexpr float kBurstGain = 1000;
constexpr uint32_t kMostTokens = 16;

// A value with the sign and fraction of `bits`, and the given biased exponent.
float with_exponent(uint32_t bits, uint32_t exponent) {
  return std::bit_cast<float>((bits & 0x807FFFFF) | (exponent << 23));
}

// Exactly halfway between two neighbours in bf16, fp16 or FP8.
float tie_near(float value, uint32_t bits) {
  const uint32_t half = uint32_t{1} << std::array{15, 12, 19}.at(bits % 3);
  return std::bit_cast<float>((std::bit_cast<uint32_t>(value) & ~(2 * half - 1)) | half);
}

}  // namespace

struct Gradients::Request {
  uint64_t iteration;
  size_t tensor;
  int microbatch;
  ElementMap elements;
  std::span<float> values;
};

Gradients::Gradients(const Model& model, GradientPattern pattern, uint64_t seed, int64_t iterations,
                     const Batching& batching)
    : GradientSource(batching),
      model_(model),
      pattern_(pattern),
      seed_(seed),
      iterations_(iterations),
      deviation_(static_cast<float>(0.5 / std::sqrt(static_cast<double>(model.elements())))) {
  for (const ParallelRole& role : parallel_roles(model)) {
    const int unless_tied = role.partial == ParallelRole::Partial::never ? 1 : kSequenceParts;
    parts_.push_back(role.is_tied ? 2 : unless_tied);
  }
}

RandomStream Gradients::stream(Purpose purpose, const Request& request) const {
  return RandomStream(seed_, purpose, request.tensor, request.iteration,
                      static_cast<uint64_t>(request.microbatch))
      .through(request.elements);
}

// The same in every step and microbatch.
RandomStream Gradients::lasting_stream(Purpose purpose, const Request& request) const {
  return RandomStream(seed_, purpose, request.tensor, 0).through(request.elements);
}

// Replaces each value with change(value, fresh random bits).
template <class Change>
void Gradients::change_each(const Request& request, Change change, Purpose purpose) const {
  std::vector<uint32_t> bits(request.values.size());
  stream(purpose, request).fill(0, bits);
  std::transform(request.values.begin(), request.values.end(), bits.begin(), request.values.begin(),
                 change);
}

int64_t Gradients::tokens(int64_t iteration, int microbatch) const {
  return 1 + RandomStream(seed_, Purpose::token_counts, 0, static_cast<uint64_t>(iteration))
                     .at(microbatch) %
                 kMostTokens;
}

void Gradients::fill_leaf(int64_t iteration, size_t tensor, const Leaf& leaf,
                          const ElementMap& elements, std::span<float> values) const {
  const Request request{static_cast<uint64_t>(iteration), tensor, leaf.microbatch, elements,
                        values};
  fill_microbatch(request);
  if (batching().per_token) {
    const auto count = static_cast<float>(tokens(iteration, leaf.microbatch));
    for (float& value : values) value *= count;
  }
  if (!leaf.part || parts_[tensor] == 1) return;
  const auto mask = static_cast<uint32_t>(parts_[tensor] - 1);
  change_each(
      request,
      [&](float value, uint32_t bits) {
        return std::cmp_equal(bits & mask, *leaf.part) ? value : -0.0F;
      },
      Purpose::gradient_part);
}

void Gradients::fill_microbatch(const Request& request) const {
  const auto iteration = static_cast<int64_t>(request.iteration);
  // Which elements are live, or burst, is the step's choice, so that averaging does not hide it.
  Request of_step = request;
  of_step.microbatch = 0;
  switch (pattern_) {
    case GradientPattern::gaussian:
      return fill_gaussian(request, 1);
    case GradientPattern::uniform:
      return fill_uniform(stream(Purpose::gradient_radius, request), 0,
                          deviation_ * std::numbers::sqrt3_v<float>, request.values);
    case GradientPattern::wide:
      fill_gaussian(request, kWideGain);
      return spread_widely(request);
    case GradientPattern::decaying:
      return fill_gaussian(request, decay_at(iteration));
    case GradientPattern::sparse:
      fill_gaussian(request, std::sqrt(float{kLiveRowOdds * kLiveElementOdds}));
      return thin_out(of_step);
    case GradientPattern::spiky:
      fill_gaussian(request, 1);
      if (!bursts_at(iteration)) return;
      return change_each(of_step, [](float value, uint32_t bits) {
        return bits % kBurstElementOdds == 0 ? value * kBurstGain : value;
      });
    case GradientPattern::noise:
      return fill_noise(request, 1);
    case GradientPattern::zeros:
      return change_each(request,
                         [](float, uint32_t bits) { return bits % 2 == 0 ? 0.0F : -0.0F; });
    case GradientPattern::subnormal:
      // Half are subnormal themselves, and half have subnormal squares.
      return change_each(request, [](float, uint32_t bits) {
        return with_exponent(bits, (bits >> 23) % 2 == 0 ? 0 : 54 + (bits >> 24) % 16);
      });
    case GradientPattern::ties:
      fill_gaussian(request, 1);
      return change_each(request, &tie_near);
    case GradientPattern::huge:
      // From 2^56 to 2^72, across the point where a square overflows.
      fill_gaussian(request, 1);
      return change_each(request, [](float value, uint32_t bits) {
        return (bits >> 23) % 16 == 0 ? with_exponent(bits, 183 + (bits >> 27) % 16) : value;
      });
    case GradientPattern::nonfinite:
      fill_gaussian(request, 1);
      return poison(request);
    case GradientPattern::recorded:
      throw std::logic_error("recorded gradients come from their trace");
  }
}

void Gradients::fill_gaussian(const Request& request, float gain) const {
  const float noise_gain = gain / std::sqrt(1 + kSignal * kSignal);
  fill_noise(request, noise_gain);
  add_normal(lasting_stream(Purpose::signal_radius, request),
             lasting_stream(Purpose::signal_angle, request), deviation_ * noise_gain * kSignal,
             request.values);
}

void Gradients::fill_noise(const Request& request, float gain) const {
  // Averaging M microbatches divides their noise by the root of M.
  const float spread = std::sqrt(static_cast<float>(batching().microbatches));
  fill_normal(stream(Purpose::gradient_radius, request), stream(Purpose::gradient_angle, request),
              0, deviation_ * gain * spread, request.values);
}

void Gradients::spread_widely(const Request& request) const {
  std::vector<float> exponents(request.values.size());
  fill_normal(lasting_stream(Purpose::spread_radius, request),
              lasting_stream(Purpose::spread_angle, request), 0, kWideSigma, exponents);
  multiply_by_exp(exponents, request.values);
}

void Gradients::thin_out(const Request& request) const {
  change_each(request,
              [](float value, uint32_t bits) { return bits % kLiveElementOdds == 0 ? value : 0; });
  const Shape& shape = model_.tensors[request.tensor].shape;
  const int64_t row_length = shape.size() < 2 ? 1 : element_count(shape) / shape[0];
  const RandomStream rows(seed_, Purpose::live_rows, request.tensor, 0);
  request.elements.for_each_run(request.values, [&](int64_t first, std::span<float> run) {
    const int64_t end = first + std::ssize(run);
    for (int64_t row = first / row_length; row * row_length < end; ++row) {
      if (rows.at(row) % kLiveRowOdds == 0) continue;
      std::fill(run.begin() + (std::max(row * row_length, first) - first),
                run.begin() + (std::min((row + 1) * row_length, end) - first), 0.0F);
    }
  });
}

// Every third step, from the first, has one bad value: in turn at either end of each tensor,
// and in one microbatch, so on one rank.
void Gradients::poison(const Request& request) const {
  const uint64_t turn = request.iteration / 3;
  if (request.iteration % 3 != 1 || request.tensor != turn / 2 % model_.tensors.size()) return;
  const int64_t index = turn % 2 == 0 ? element_count(model_.tensors[request.tensor].shape) - 1 : 0;
  const int64_t length = std::ssize(request.values);
  const int64_t at = request.elements.count_before(index, length);
  const int microbatches = batching().microbatches;
  if (index < 0 || at == length || request.elements.logical(at) != index ||
      request.microbatch != microbatches - 1 - static_cast<int>(turn % microbatches))
    return;
  using Limits = std::numeric_limits<float>;
  request.values[static_cast<size_t>(at)] =
      std::array{Limits::infinity(), Limits::quiet_NaN(), -Limits::infinity()}.at(turn % 3);
}

float Gradients::decay_at(int64_t iteration) const {
  const float progress =
      static_cast<float>(iteration - 1) / static_cast<float>(std::max<int64_t>(iterations_ - 1, 1));
  const float exponent = -kLogOfDecay * progress;
  float gain = 1;
  multiply_by_exp({&exponent, 1}, {&gain, 1});
  return gain;
}

// Once in each run of kBurstStepOdds steps, but never on the first step.
bool Gradients::bursts_at(int64_t iteration) const {
  const uint32_t bits =
      RandomStream(seed_, Purpose::bursts, 0, 0).at((iteration - 1) / kBurstStepOdds);
  return (iteration - 1) % kBurstStepOdds == 1 + bits % (kBurstStepOdds - 1);
}

}  // namespace optbench::workload
