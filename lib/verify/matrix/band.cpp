#include "lib/verify/matrix/band.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace optbench::verify {
namespace {

// These widths are empirical. Each has a part for roundings that cancel, and one for those that are
// all the same. The first pair is relative to the value as it enters the first iteration.
constexpr double kStartWidth = 0x1p-10;
constexpr double kCoherentStartWidth = 0x1p-7;
// The second is relative to the sum of the magnitudes of each iteration's three terms.
constexpr double kTermWidth = 0x1p-12;
constexpr double kCoherentTermWidth = 0x1p-9;

constexpr int kSamplesInBand = 9;
// No iteration in use comes back from beyond this, and a band that has diverged must stay finite.
constexpr double kDiverged = 16;

}  // namespace

double concentration_of(std::span<const float> unit_vector) {
  std::unordered_map<float, double> shares;
  for (const float entry : unit_vector)
    shares[static_cast<float>(Eigen::bfloat16(std::fabs(entry)))] += double{entry} * entry;
  double sum = 0;
  for (const auto& entry : shares) sum += entry.second * entry.second;
  return sum;
}

double iterated(double value, std::span<const NewtonSchulzStep> steps) {
  for (const auto& [a, b, c] : steps) {
    const double square = value * value;
    value = std::clamp(value * (a + square * (b + c * square)), -kDiverged, kDiverged);
  }
  return value;
}

Band band_of(const SingularValue& singular, double factor, double spread,
             std::span<const NewtonSchulzStep> steps) {
  const auto& [value, left, right] = singular;
  const double start =
      value * (kStartWidth + kCoherentStartWidth * std::sqrt(left * right)) + spread;
  const double width = kTermWidth + kCoherentTermWidth * std::max(left, right);
  Band band{value * factor - start, value * factor + start};
  for (const NewtonSchulzStep& step : steps) {
    const NewtonSchulzStep sizes{std::fabs(step.a), std::fabs(step.b), std::fabs(step.c)};
    Band next{kDiverged, -kDiverged};
    for (int sample = 0; sample < kSamplesInBand; ++sample) {
      const double x = std::lerp(band.low, band.high, sample / (kSamplesInBand - 1.0));
      const double square = x * x;
      const double error = width * std::fabs(x) * (sizes.a + square * (sizes.b + sizes.c * square));
      const double y = iterated(x, {&step, 1});
      next = {std::min(next.low, y - error), std::max(next.high, y + error)};
    }
    band = {std::max(next.low, -kDiverged), std::min(next.high, kDiverged)};
  }
  return band;
}

}  // namespace optbench::verify
