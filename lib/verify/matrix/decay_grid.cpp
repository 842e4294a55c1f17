#include "lib/verify/matrix/decay_grid.h"

#include <cmath>
#include <set>

#include "lib/reference/rounding.h"
#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

constexpr size_t kMostChangesTried = 4096;
// A change counts only if its error is under an eighth of the grid's spacing, so that it is on the
// grid by chance at most one time in four. This many distinct ones are all on it once in 2^64.
constexpr size_t kLeastDistinctChanges = 32;
constexpr double kShareThatFits = 0.99;
constexpr double kShareThatDoesNot = 0.75;

}  // namespace

std::optional<double> DecayGrid::share_on_grid(double decay) const {
  std::set<double> distinct;
  double known = 0;
  double on_grid = 0;
  for (size_t i = 0; i < std::min(old_.size(), kMostChangesTried); ++i) {
    const double p = old_[i];
    const double change = std::fabs(p - new_[i] - decay * p);
    // The weight meets the rounding of the decay's factor, of its product, and of the sum. The
    // change meets those of the lr, of two scales and of their products.
    const double error = kFp32Roundoff * (3 * std::fabs(p) + 7 * change) / unit_;
    const double spacing = std::ldexp(reference::binade(change / unit_), -mantissa_bits_);
    if (!(8 * error < spacing)) continue;
    const double nearest = std::round(change / unit_ / spacing) * spacing;
    distinct.insert(nearest);
    ++known;
    on_grid += std::fabs(change / unit_ - nearest) <= error ? 1 : 0;
  }
  return distinct.size() < kLeastDistinctChanges ? std::nullopt : std::optional(on_grid / known);
}

std::optional<DecayGrid> DecayGrid::find(std::span<const float> old_weights,
                                         std::span<const float> new_weights,
                                         std::span<const double> units,
                                         std::span<const double> decays) {
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    for (const double decay : decays) {
      for (const double unit : units) {
        const DecayGrid grid(old_weights, new_weights, unit, traits(dtype).mantissa_bits);
        if (grid.share_on_grid(decay) >= kShareThatFits) return grid;
      }
    }
  }
  return std::nullopt;
}

bool DecayGrid::rules_out(double decay) const {
  return share_on_grid(decay).value_or(1) < kShareThatDoesNot;
}

}  // namespace optbench::verify
